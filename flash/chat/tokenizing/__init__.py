"""Tokenizing whole data sets quickly, or estimating their tokens."""
