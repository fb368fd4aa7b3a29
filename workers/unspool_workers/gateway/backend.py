"""What all of a gateway's requests share."""

import asyncio
from collections import defaultdict

from unspool.broker.client.connection import Connection
from unspool.broker.client.monitoring import Monitor
from unspool.broker.store.deployment import Deployment
from unspool_schemas import Unavailable
from unspool_workers.dialects.known_models import KnownModels
from unspool_workers.gateway.liveness import Liveness
from unspool_workers.gateway.observing import ResponseCounts
from unspool_workers.gateway.pending import PendingResponses

_PING_RETRY_FOR = 1.0
_PING_TIMEOUT = 1.5
_QUESTIONS_AT_ONCE = 3


class Backend:
    def __init__(self, deployment: Deployment, worker_wait: float) -> None:
        self.deployment = deployment
        # Do not warn of jobs that have no worker: that would flood the log, and the metrics already
        # show them.
        self.connection = Connection(deployment, warns=False)
        self.jobs, self.events = self.connection.jobs, self.connection.events
        self.groups = self.connection.groups
        self.monitor = Monitor(deployment)
        self.models = KnownModels(deployment)
        self.liveness = Liveness(deployment, worker_wait)
        self.response_counts = ResponseCounts(self.monitor)
        self.pending = PendingResponses()
        # By tenant, and by whether the questions have images. A generator answers four of each kind
        # at once, so one tenant's cannot hold up all others'.
        self.tokenizer_turns = defaultdict[tuple[str | None, bool], asyncio.Semaphore](
            lambda: asyncio.Semaphore(_QUESTIONS_AT_ONCE)
        )
        self._ping: asyncio.Task[None] | None = None

    async def check_redis(self) -> None:
        """Raise `Unavailable` unless Redis answers a ping. Concurrent callers share one ping.

        Requests in progress wait for an outage to end, but a new request should fail quickly.
        """
        if self._ping is None or self._ping.done():
            self._ping = asyncio.create_task(self._ping_redis())
        await asyncio.shield(self._ping)

    async def _ping_redis(self) -> None:
        try:
            await self.monitor.ping(retry_for=0, timeout=_PING_TIMEOUT)
        except Unavailable:
            # Try again: under a burst of requests, this process may have been too busy to read the
            # reply in time.
            await self.monitor.ping(_PING_RETRY_FOR, _PING_TIMEOUT)
