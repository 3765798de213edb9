"""SSH: the forward that brings the server to a worker, and the provider of machines that one can log in to."""
