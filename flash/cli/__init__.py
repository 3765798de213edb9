"""The `flash` command: parse, call, print."""
