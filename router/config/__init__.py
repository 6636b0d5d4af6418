"""The fleet file: its schema, and reading it."""
