"""The HTTP gateway: OpenAI's chat API and the job routes. It keeps all state in Redis."""
