"""HTTP: OpenAI's chat API and the job routes. All state is in Redis."""
