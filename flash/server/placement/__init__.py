"""What a run needs of a machine, and which offers could meet it."""
