"""OpenAI's completions, with vLLM's additions: raw prompts in, and raw text out."""
