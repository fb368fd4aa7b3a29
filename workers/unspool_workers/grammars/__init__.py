"""From a constraint and a model's formats to a grammar in llguidance's Lark dialect."""
