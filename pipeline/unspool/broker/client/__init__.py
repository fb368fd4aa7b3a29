"""What producers, consumers and operators do in Redis."""
