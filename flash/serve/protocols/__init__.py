"""The chat protocols. Each turns its request into a Chat, and an Answer into its body or its events."""
