"""The forward passes: unpacked, packed and fused."""
