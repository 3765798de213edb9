"""`flash models`."""
