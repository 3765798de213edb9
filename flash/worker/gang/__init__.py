"""A worker as one node of a gang: node 0 leads the attempt, and the others lend it their GPUs."""
