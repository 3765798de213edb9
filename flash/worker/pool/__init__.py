"""The agent that offers this computer to a control plane's pool."""
