"""OpenAI's batch files, run so that a kill loses nothing and repeats nothing."""
