"""vLLM, driven through its async API. Its engine core and workers are processes of their own."""
