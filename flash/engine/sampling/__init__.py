"""Samplers, which generate rollouts from the policy's current weights."""
