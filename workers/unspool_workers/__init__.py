"""What runs as a process: generators, parsers, the gateway and the command line."""
