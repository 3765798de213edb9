"""Rows in a compact form, and the cache that holds them. No torch."""
