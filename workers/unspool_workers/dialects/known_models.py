"""Refusing a mistyped model's name, which would otherwise wait for a generator."""

from time import monotonic

from unspool.broker.store.deployment import Deployment
from unspool_workers.dialects.errors import ApiError

_TRUSTED_FOR = 1.0  # so that `unspool forget` soon reaches every gateway


class KnownModels:
    """Those that a generator has announced. A name that is not among them is looked up at once."""

    def __init__(self, deployment: Deployment) -> None:
        self._deployment = deployment
        self._names: list[str] = []
        self._trusted_until = 0.0

    async def check(self, model: str, *, unless_none_is_known: bool = False) -> None:
        if model not in self._names or monotonic() > self._trusted_until:
            self._trusted_until = monotonic() + _TRUSTED_FOR
            await self._deployment.look_for_layout()
            self._names = await self._deployment.known_models()
        if model in self._names or (unless_none_is_known and not self._names):
            return
        names = ", ".join(map(repr, self._names)) or "none; start `unspool generator`"
        raise ApiError(
            404, "model_not_found", f"No generator has served {model!r}. Known models: {names}."
        )
