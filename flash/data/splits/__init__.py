"""The train/eval split. It holds cases out of the training rows, without leakage through duplicates."""

HELD_OUT_SPLITS = ("eval", "validation", "valid", "val", "dev", "test")
"""In order of preference. A test split comes last: it is for the final model, and often has no answers."""
