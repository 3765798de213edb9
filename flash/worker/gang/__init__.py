"""What the worker of a gang's node knows, and how node 0 gathers the others."""
