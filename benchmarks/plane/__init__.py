"""Benchmarks of the control plane. They use the database and the store that `flash-server` would."""
