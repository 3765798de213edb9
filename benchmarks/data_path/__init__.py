"""The time and memory that it takes to make rows ready for training."""
