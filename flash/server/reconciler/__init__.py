"""The background loop that makes the machines match the database."""
