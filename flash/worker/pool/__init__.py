"""The agent that offers this computer to a server's pool."""
