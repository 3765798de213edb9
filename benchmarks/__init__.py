"""Times Flash's training step beside tuned TRL's. Run it with `python -m benchmarks`."""
