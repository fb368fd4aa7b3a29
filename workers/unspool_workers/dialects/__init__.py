"""OpenAI's chat API in terms of jobs: what the gateway and batch files share."""
