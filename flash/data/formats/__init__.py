"""Dataset formats: what a row's columns mean, and the conversation that they make."""
