"""Where machines come from: one module a provider."""
