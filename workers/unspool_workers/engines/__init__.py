"""Engines turn prompts into tokens. Each is imported only when it is chosen."""
