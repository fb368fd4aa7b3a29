"""A running vLLM or SGLang server, driven over HTTP. Nothing here may import torch."""
