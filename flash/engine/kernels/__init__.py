"""Triton kernels. Those between a layer's matrix products are each one pass over memory, in fp32.

Their rows may be wider than what they read or write, since a FusedLinear's inputs and gradients have more columns.
"""
