"""The training loop, its algorithms, evaluation and checkpoints."""
