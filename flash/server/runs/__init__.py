"""A run's life: submission, state changes, reports and retention."""
