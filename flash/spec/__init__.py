"""The run spec: its schema, how it is loaded and validated, and what each algorithm needs of it."""
