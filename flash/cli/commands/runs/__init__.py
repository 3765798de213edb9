"""`flash runs`."""
