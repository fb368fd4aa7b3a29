"""Keeping the answers in one output file to one version of each model."""

from collections.abc import Mapping, Sequence

from unspool.broker.store.deployment import Deployment
from unspool_schemas import Result
from unspool_workers.batch.lines import BatchError


class VersionCheck:
    """A model's version is that of its answers in the file, or else that of its first new one."""

    def __init__(self, deployment: Deployment, in_file: Mapping[str, str]) -> None:
        self._deployment = deployment
        self._versions = dict(in_file)

    async def accepts(self, results: Sequence[Result]) -> bool:
        """False if another version gave one of these results, and the line should run again.

        While another version is alive, this raises `BatchError` instead: running lines until the
        right one happens to get them could waste most of the fleet's work.
        """
        for result in results:
            model, version = result.model, next(reversed(result.model_versions), None)
            if version and version != self._versions.setdefault(model, version):
                await self._check(model)
                return False
        return True

    async def check_fleet(self) -> None:
        """Raise `BatchError` if another version of a model in the file is alive."""
        for model in self._versions:
            await self._check(model)

    async def _check(self, model: str) -> None:
        workers, wanted = await self._deployment.workers(), self._versions[model]
        live = {w.model_version for w in workers if w.model == model and not w.is_draining}
        if others := live - {wanted}:
            raise BatchError(
                f"The output's answers came from the version {wanted!r} of {model!r}, which is now "
                f"served as {min(others)!r}{' too' * (wanted in live)}. Serve only {wanted!r}, "
                "choose another -o, or pass --allow-model-change to mix them."
            )
