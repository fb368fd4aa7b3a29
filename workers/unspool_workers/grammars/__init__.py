"""Builds a grammar, in llguidance's Lark dialect, from a constraint and a model's formats."""
