"""Refusing a request for an unknown model. With a mistyped name, it would wait for a generator."""

from collections.abc import Callable
from time import monotonic

from unspool.broker.store.deployment import Announcement, Deployment
from unspool_workers.dialects.base import Abilities
from unspool_workers.dialects.errors import ApiError

_CACHE_SECONDS = 1.0  # short, so that `unspool forget` soon takes effect in every gateway
_NONE_IS_SHOWN = "Start `unspool generator` for it, and check that your key may use it."


class KnownModels:
    """A cache of the models that generators have announced. A miss refreshes it at once."""

    def __init__(self, deployment: Deployment) -> None:
        self._deployment = deployment
        self._names: list[str] = []
        self._expires_at = 0.0
        self._workers: list[Announcement] = []
        self._workers_expire_at = 0.0

    async def generators_of(self, model: str) -> list[Announcement]:
        """Those that are alive."""
        is_cached = any(worker.model == model for worker in self._workers)
        if not is_cached or monotonic() > self._workers_expire_at:
            self._workers_expire_at = monotonic() + _CACHE_SECONDS
            self._workers = await self._deployment.workers()
        return [worker for worker in self._workers if worker.model == model]

    async def abilities_of(self, model: str) -> Abilities:
        live = await self.generators_of(model)
        if not live and (last := await self._deployment.last_generator(model)):
            live = [last]
        return Abilities(
            sees_images=not live or any(worker.sees_images for worker in live),
            reasons=any(worker.reasons for worker in live),
        )

    async def check(
        self,
        model: str,
        *,
        unless_none_is_known: bool = False,
        is_shown: Callable[[str], bool] = lambda name: True,
    ) -> None:
        """Raise `ApiError` for an unknown model. One that fails `is_shown` counts as unknown."""
        if model not in self._names or monotonic() > self._expires_at:
            self._expires_at = monotonic() + _CACHE_SECONDS
            await self._deployment.look_for_layout()
            self._names = await self._deployment.known_models()
        shown = list(filter(is_shown, self._names))
        if model in shown or (unless_none_is_known and not self._names):
            return
        # The message is the same for a hidden model, so that it does not show that one exists.
        names = ", ".join(map(repr, shown))
        advice = f"Known models: {names}." if shown else _NONE_IS_SHOWN
        raise ApiError(404, "model_not_found", f"The model {model!r} is not available. {advice}")
