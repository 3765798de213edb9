"""Organisations, their API keys, and workers' tokens."""
