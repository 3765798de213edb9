"""This computer's GPUs and worker processes, for `local`, `docker` and the pool's agent."""
