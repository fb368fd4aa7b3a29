"""Sending commands to Redis: one server, a cluster or Sentinel, with retries."""
