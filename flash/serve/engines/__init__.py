"""Inference engines: vLLM and transformers."""
