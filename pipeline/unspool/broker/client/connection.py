"""Everything that a producer or a consumer needs of one deployment, wired together."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager
from time import monotonic

from unspool.broker.client.events import Events
from unspool.broker.client.groups import Groups
from unspool.broker.client.jobs import Jobs
from unspool.broker.store.deployment import Deployment
from unspool_schemas import Unavailable

log = logging.getLogger("unspool")

_WARNING_INTERVAL = 10.0  # seconds between two checks for one model's workers


class Connection:
    """A deployment's jobs, events and groups, for `Client`, the gateway, batch files and the CLI.

    With `warns`, a warning is logged when a reader waits for a job that no live worker can serve.
    """

    def __init__(self, deployment: Deployment, *, warns: bool = True) -> None:
        self.deployment = deployment
        self.jobs = Jobs(deployment)
        self.events = Events(self.jobs, on_wait=self.warn_if_unserved)
        self.groups = Groups(deployment)
        self._warns = warns
        self._checked_at: dict[str, float] = {}  # by model

    async def aclose(self) -> None:
        """End all reads. The deployment stays open, for its owner to close."""
        await self.events.aclose()
        await self.groups.aclose()
        await self.jobs.read_marks.aclose()

    async def warn_if_unserved(self, model: str, state: str) -> None:
        """Log a warning if a job of this model, in this state, lacks a generator or a parser."""
        if not self._warns:
            return
        now = monotonic()
        if model in self._checked_at and now - self._checked_at[model] < _WARNING_INTERVAL:
            return
        recent = {name: at for name, at in self._checked_at.items() if now - at < _WARNING_INTERVAL}
        self._checked_at = recent | {model: now}
        try:
            # The list of workers is on the first shard. If that shard is down, it must not hold up
            # a reader whose job is on another.
            async with asyncio.timeout(1):
                workers = await self.deployment.workers()
        except (TimeoutError, Unavailable):
            return
        served = sorted({worker.model for worker in workers if worker.role == "generator"})
        if state in ("queued", "running") and model not in served:
            log.warning(
                "No generator serves the model %r, so the job waits for one. Live models: %s.",
                model,
                ", ".join(map(repr, served)) or "none",
            )
        if not any(worker.role == "parser" for worker in workers):
            log.warning("No parser is alive, so no events will come. Start one: unspool parser")


@asynccontextmanager
async def connected(url: str | None, prefix: str | None) -> AsyncIterator[Connection]:
    """Open a `Connection` and its own `Deployment`, and close both afterwards.

    Connecting does not store a layout, so it does not fix the number of shards.
    """
    async with (
        aclosing(await Deployment.connect(url, prefix, shards=None)) as deployment,
        aclosing(Connection(deployment)) as connection,
    ):
        yield connection
