"""The only place where messages become tokens and tokens become messages."""
