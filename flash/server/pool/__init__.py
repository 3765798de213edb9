"""The pool of users' own machines."""
