"""Sweeps of the learning rate, by which the default rule is fitted and checked."""
