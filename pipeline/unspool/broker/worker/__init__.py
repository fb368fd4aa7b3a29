"""What generators and parsers do in Redis: claim jobs, keep their leases and write output."""
