"""Typed clients of the REST API."""
