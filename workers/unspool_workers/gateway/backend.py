"""What all of a gateway's requests share."""

import asyncio

from unspool.broker.client.connection import Connection
from unspool.broker.client.monitoring import Monitor
from unspool.broker.store.deployment import Deployment
from unspool_schemas import Unavailable
from unspool_workers.dialects.known_models import KnownModels
from unspool_workers.gateway.pending import PendingResponses

_PING_RETRY_FOR = 1.0
_PING_TIMEOUT = 1.5


class Backend:
    def __init__(self, deployment: Deployment) -> None:
        self.deployment = deployment
        # Waiting jobs show in the metrics, and a warning for each would flood the log.
        self.connection = Connection(deployment, warns=False)
        self.jobs, self.events = self.connection.jobs, self.connection.events
        self.monitor = Monitor(deployment)
        self.models = KnownModels(deployment)
        self.pending = PendingResponses()
        self._ping: asyncio.Task[None] | None = None

    async def check_redis(self) -> None:
        """Requests under way sit out an outage, but new ones should hear of it at once."""
        if self._ping is None or self._ping.done():
            self._ping = asyncio.create_task(self._ping_redis())
        await asyncio.shield(self._ping)

    async def _ping_redis(self) -> None:
        try:
            await self.monitor.ping(retry_for=0, timeout=_PING_TIMEOUT)
        except Unavailable:  # a burst can keep this process itself from reading the reply in time
            await self.monitor.ping(_PING_RETRY_FOR, _PING_TIMEOUT)
