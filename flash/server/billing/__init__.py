"""The ledger, each run's caps, and each organisation's quotas."""
