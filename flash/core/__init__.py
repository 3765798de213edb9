"""The API's models and errors, and the plain types that every layer shares."""
