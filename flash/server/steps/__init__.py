"""The steps of the reconciler. Providers are called outside transactions."""
