"""Multi-GPU training: ranks, the partition of a batch among them, and their samplers."""
