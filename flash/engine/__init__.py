"""The policy, tree packs, log-probs and samplers."""
