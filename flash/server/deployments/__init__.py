"""Deployments. Their machine belongs to a host: a serving job, which is placed, watched and billed like any other."""
