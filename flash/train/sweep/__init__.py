"""A sweep: its trials take turns on one loaded base, and the losers stop early."""
