"""vLLM, colocated with the trainer."""
