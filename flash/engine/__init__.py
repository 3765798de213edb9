"""The policy, tree packs, log-probs and samplers."""

import os

# Packs differ in length, and torch's usual allocator would keep blocks of every size, far beyond what the Plan counts.
if "PYTORCH_ALLOC_CONF" not in os.environ:
    os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
