"""The trainer's side of an environment server: starts its process, calls it and restarts it."""
