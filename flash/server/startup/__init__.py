"""Opens the control plane from its settings."""
