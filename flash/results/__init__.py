"""What runs have produced, read alike by the CLI and the server: curves, rollouts, comparisons and model cards."""
