"""One module for each command or group. Each parses its arguments, calls, and hands the result to `output`."""
