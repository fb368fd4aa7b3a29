"""Everything about a model but its weights: template, tokenizer and defaults."""
