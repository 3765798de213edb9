"""Pure arithmetic about a run: its steps, and how it fits a machine."""
