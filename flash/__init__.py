"""Flash: LoRA post-training from one small spec."""

__version__ = "0.2.0"
