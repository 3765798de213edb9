"""What every layer shares: the spec, ids, events, states and errors."""
