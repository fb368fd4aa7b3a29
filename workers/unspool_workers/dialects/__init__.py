"""The HTTP APIs that unspool speaks. base.py says what a dialect is, and how to add one."""
