"""Running OpenAI's batch files. A run that is killed resumes without losing or repeating work."""
