"""Messages to text, through a model's own chat template."""
