"""A teacher behind an OpenAI-style API. No torch: the CLI tries the API before a machine is rented."""
