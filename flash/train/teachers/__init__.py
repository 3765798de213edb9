"""Teachers for on-policy distillation: a model on the same machine, or one behind an API."""
