"""Whether the deployment has the workers that a request needs, and since when it has not."""

import asyncio
import logging
from time import monotonic

from unspool.broker.store.deployment import Deployment
from unspool_schemas import Unavailable
from unspool_workers.dialects.errors import ApiError

log = logging.getLogger("unspool")

DEFAULT_WORKER_WAIT = 60.0
_INTERVAL = 1.0
_WARN_AFTER = 3.0  # just after Redis has stalled, live workers look dead
_PARSER = ""  # in place of a model's name


class Liveness:
    """Each gateway keeps its own times, so an absence counts from its start at the earliest."""

    def __init__(self, deployment: Deployment, worker_wait: float) -> None:
        self._deployment, self._worker_wait = deployment, worker_wait
        self._absent_since: dict[str, float] = {}
        self._warned_of: set[str] = set()

    def refusal(self, model: str, has_begun: bool) -> ApiError | None:
        """The error for a plain request that should wait no longer.

        A job that has begun waits for its generator to come back, so that its work is not lost.
        """
        for name in (_PARSER,) if has_begun else (model, _PARSER):
            absent_for = monotonic() - self._absent_since.get(name, float("inf"))
            if 0 < self._worker_wait <= absent_for:
                return ApiError(
                    503,
                    "no_generator" if name else "no_parser",
                    f"{_lack_of(name)} for {absent_for:.0f} s. Start one. To wait for it, use "
                    "/v1/jobs, or send an `Idempotency-Key`.",
                )
        return None

    async def keep_watching(self) -> None:
        while True:
            try:
                await self._look()
            except Unavailable:  # nothing is known of the workers during an outage
                self._absent_since.clear()
            await asyncio.sleep(_INTERVAL)

    async def _look(self) -> None:
        live = {worker.model for worker in await self._deployment.workers()}
        needed, now = {_PARSER, *await self._deployment.known_models()}, monotonic()
        self._absent_since = {name: self._absent_since.get(name, now) for name in needed - live}
        for name in self._warned_of & live:
            log.info("%s is alive again.", f"A generator of {name!r}" if name else "A parser")
        self._warned_of &= self._absent_since.keys()
        for name, since in self._absent_since.items():
            if now - since >= _WARN_AFTER and name not in self._warned_of:
                self._warned_of.add(name)
                log.warning("%s for %.0f s, so any jobs must wait.", _lack_of(name), now - since)


def _lack_of(name: str) -> str:
    return f"No generator has served {name!r}" if name else "No parser has been alive"
