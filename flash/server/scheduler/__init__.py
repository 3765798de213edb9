"""Finds machines for queued runs. Providers are called outside transactions."""
