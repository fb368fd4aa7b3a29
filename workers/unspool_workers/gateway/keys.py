"""The gateway's API keys, and the caller that each belongs to."""

import asyncio
import logging
from collections.abc import Sequence
from hashlib import sha256
from pathlib import Path

from unspool.broker.store.settings import TenantPolicy
from unspool_workers.gateway.caller import Caller
from unspool_workers.gateway.tenants_file import read_tenants
from unspool_workers.runtime.errors import SetupError

log = logging.getLogger("unspool")


class Keys:
    """The gateway's keys: each `--api-key`, and those in its tenants file.

    They are looked up by their digests, so the time that this takes says nothing about a key.
    """

    def __init__(self, api_keys: Sequence[str] = (), file: Path | None = None) -> None:
        self.file = file
        self.has_changed = asyncio.Event()
        self.are_required = bool(api_keys or file)
        self._of_flags = {
            digest: Caller(tenant=f"key-{digest.hex()[:12]}", reaches_unowned=True)
            for digest in (sha256(key.encode()).digest() for key in api_keys)
        }
        self._of_file = read_tenants(file) if file else {}

    def caller_for(self, key: bytes) -> Caller | None:
        digest = sha256(key).digest()
        return self._of_file.get(digest) or self._of_flags.get(digest)

    def policies(self) -> dict[str, TenantPolicy]:
        return {c.tenant: c.policy for c in self._of_file.values() if c.tenant and c.policy}

    def reload(self) -> None:
        """Read the file again. If it is bad, this logs why and changes nothing."""
        assert self.file
        try:
            self._of_file = read_tenants(self.file)
        except SetupError as error:
            log.error("%s The tenants from before stay in force.", error)
        else:
            log.info("Read %s again.", self.file)
            self.has_changed.set()
