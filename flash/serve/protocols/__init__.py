"""The OpenAI- and Anthropic-compatible APIs. Each turns its request into a Chat, and an Answer into JSON or events."""
