"""Finds machines for queued runs. Providers are called outside transactions, and only by their own threads."""
