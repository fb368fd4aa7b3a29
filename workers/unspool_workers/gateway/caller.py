"""Who makes a request, and what that caller may reach."""

import re
from dataclasses import dataclass

from unspool.broker.client.submission import Submitter
from unspool.broker.store.settings import TenantPolicy

API_KEY_RULE = "1 to 1,024 ASCII characters, and no spaces"


def is_api_key(text: str) -> bool:
    return re.fullmatch(r"[!-~]{1,1024}", text) is not None


@dataclass(frozen=True, kw_only=True)
class Caller:
    tenant: str | None  # None on a gateway that has no keys
    is_operator: bool = False  # reaches every tenant's jobs and figures
    reaches_unowned: bool = False  # also reaches the jobs that have no tenant
    models: frozenset[str] | None = None  # None allows all
    policy: TenantPolicy | None = None

    @property
    def submitter(self) -> Submitter:
        return Submitter(self.policy, self.reaches_unowned)

    @property
    def job_tenants(self) -> list[str] | None:
        """The tenants whose jobs it reaches, where "" means none. None means all."""
        if self.is_operator or self.tenant is None:
            return None
        return [self.tenant, ""] if self.reaches_unowned else [self.tenant]

    def may_use(self, model: str) -> bool:
        return self.models is None or model in self.models


ANONYMOUS = Caller(tenant=None, is_operator=True, reaches_unowned=True)
