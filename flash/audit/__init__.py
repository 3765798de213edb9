"""Checks a run against its own record. Only `weights` imports torch, and it has a process of its own."""
