"""Deployments. Their machine belongs to a host: a run that is placed, watched and billed like any other."""
