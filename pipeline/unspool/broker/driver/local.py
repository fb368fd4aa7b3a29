"""Where the Redis of `unspool serve` listens, which is where clients look by default."""

import os
from pathlib import Path

from platformdirs import user_data_path


def local_socket() -> Path:
    return user_data_path("unspool") / "redis.sock"


def local_url() -> str:
    return f"unix://{local_socket()}"


def default_url() -> str:
    return os.environ.get("UNSPOOL_REDIS_URL") or local_url()
