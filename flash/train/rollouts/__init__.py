"""Generates episodes between the sampler and the environment."""
