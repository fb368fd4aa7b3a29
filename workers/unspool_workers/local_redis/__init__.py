"""A redis-server of our own, on a Unix socket, for `unspool run` and `unspool serve`."""

from unspool_workers.local_redis.durable import durable_redis
from unspool_workers.local_redis.process import is_listening
from unspool_workers.local_redis.throwaway import throwaway_redis

__all__ = ["durable_redis", "is_listening", "throwaway_redis"]
