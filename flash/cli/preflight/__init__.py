"""Checks and quotes on the user's machine, before anything is rented."""
