"""Telling someone who waits on a job that no worker is there to do it."""

import asyncio
import logging
from time import monotonic

from unspool.broker.store.deployment import Deployment
from unspool_schemas import Unavailable

log = logging.getLogger("unspool")

_INTERVAL = 10.0  # between two looks for one model's workers


class Vacancies:
    def __init__(self, deployment: Deployment) -> None:
        self._deployment = deployment
        self._checked_at: dict[str, float] = {}  # by model

    async def warn(self, model: str, state: str) -> None:
        """Log a warning if a job of this model, in this state, lacks a generator or a parser."""
        now = monotonic()
        if model in self._checked_at and now - self._checked_at[model] < _INTERVAL:
            return
        recent = {name: at for name, at in self._checked_at.items() if now - at < _INTERVAL}
        self._checked_at = recent | {model: now}
        try:
            async with asyncio.timeout(1):  # the list is on the first shard, and the job may not be
                workers = await self._deployment.workers()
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
