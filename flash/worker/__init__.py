"""Runs one attempt on a machine and reports it to the control plane."""
