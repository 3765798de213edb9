"""The control plane: routes, tables and reconcilers."""
