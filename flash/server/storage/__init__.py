"""The object store for files, and encryption at rest."""
