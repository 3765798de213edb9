"""Scores the held-out cases before and after training, for the verdict."""
