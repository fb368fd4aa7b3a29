"""Keeping the answers in one output file to one version of each model."""

from collections.abc import Mapping, Sequence

from unspool.broker.store.deployment import Deployment
from unspool_schemas import Result
from unspool_workers.batch.input_file import BatchError


class VersionCheck:
    """A model's version is that of its answers in the file, or else that of its first new one."""

    def __init__(self, deployment: Deployment, in_file: Mapping[str, str]) -> None:
        self._deployment = deployment
        self._versions = dict(in_file)

    async def accepts(self, results: Sequence[Result]) -> bool:
        """False if another version gave one of these results, and the line should run again.

        That happens while a rollout has both versions alive. Once the file's version is gone, this
        raises `BatchError`.
        """
        for result in results:
            model, version = result.model, next(reversed(result.model_versions), None)
            if version and version != self._versions.setdefault(model, version):
                await self._check(model, seen=version)
                return False
        return True

    async def check_fleet(self) -> None:
        """Raise `BatchError` if only other versions of a model in the file are alive."""
        for model in self._versions:
            await self._check(model, seen=None)

    async def _check(self, model: str, seen: str | None) -> None:
        workers = await self._deployment.workers()
        live = {w.model_version for w in workers if w.model == model and not w.is_draining}
        wanted, other = self._versions[model], seen or min(live, default=None)
        if other and wanted not in live:
            raise BatchError(
                f"The output's answers came from the version {wanted!r} of {model!r}, which is now "
                f"served as {other!r}. Serve {wanted!r} again, choose another -o, or pass "
                "--allow-model-change to mix them."
            )
