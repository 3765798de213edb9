"""The frozen base model, its LoRA adapters, and their merged weights."""
