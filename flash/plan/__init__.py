"""Pure arithmetic about a run: its steps, memory, time and price, and the machines that it fits."""
