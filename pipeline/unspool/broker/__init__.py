"""The only code that knows Redis: keys, scripts, leases and readers."""
