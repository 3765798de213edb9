"""`flash env`."""
