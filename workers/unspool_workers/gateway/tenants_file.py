"""Reading the tenants file, with errors that give a line and never repeat a key."""

import re
import tomllib
from hashlib import sha256
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from unspool.broker.store.settings import TenantPolicy
from unspool_schemas.json_checks import shown
from unspool_schemas.validation import TENANT_RULE, is_tenant_name
from unspool_workers.gateway.caller import API_KEY_RULE, Caller, is_api_key
from unspool_workers.runtime.errors import SetupError
from unspool_workers.runtime.text_files import read_text

_MAX_FILE_BYTES = 16 << 20
_ABOUT_DOTS = 'Write [NAME] with nothing before it, and a name with a dot in quotes: ["a.b"].'
_DIGEST = re.compile(r"sha256:([0-9a-fA-F]{64})")
_Limit = Annotated[int, Meta(ge=1, le=10**9)]


class _Tenant(msgspec.Struct, forbid_unknown_fields=True):
    keys: str | list[str]
    weight: Annotated[float, Meta(ge=0.001, le=10**6)] = 1
    max_queued: _Limit | None = None
    max_running: _Limit | None = None
    models: str | list[str] | None = None
    operator: bool = False


class _Fault(Exception):
    def __init__(self, message: str, field: str = "") -> None:
        super().__init__(message)
        self.field = field


def read_tenants(path: Path) -> dict[bytes, Caller]:
    """The callers in a tenants file, by the digests of their keys."""
    text = read_text(path, _MAX_FILE_BYTES, called=f"the tenants file {path}")
    try:
        tables = tomllib.loads(text)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise SetupError(f"{path} is not valid TOML: {shown(error, 200)}.") from None
    if not tables:
        raise SetupError(f'{path} has no tenants. Write [NAME], and under it keys = ["A-KEY"].')
    callers: dict[bytes, Caller] = {}
    for name, table in tables.items():
        try:
            caller, digests = _read_tenant(name, table)
            for digest in digests:
                if (owner := callers.setdefault(digest, caller)) is not caller:
                    raise _Fault(f"One of its keys is also [{owner.tenant}]'s.", "keys")
        except _Fault as fault:
            line = _line_of(text, name, fault.field)
            raise SetupError(f"{path}, line {line}, [{shown(name)}]: {fault}") from None
    return callers


def _read_tenant(name: str, table: Any) -> tuple[Caller, list[bytes]]:
    if not isinstance(table, dict):
        raise _Fault("Each setting must stand under a tenant's name, written as [NAME].")
    if not is_tenant_name(name):
        raise _Fault(f"A tenant's name must be {TENANT_RULE}.")
    for field in table.keys() - set(_Tenant.__struct_fields__):
        known = ", ".join(_Tenant.__struct_fields__)
        advice = _ABOUT_DOTS * isinstance(table[field], dict)
        raise _Fault(f"`{shown(field)}` is none of: {known}. {advice}".rstrip(), field)
    try:
        tenant = msgspec.convert(table, _Tenant)
    except msgspec.ValidationError as error:
        at = re.search(r"`\$\.(\w+)", str(error))
        raise _Fault(f"{error}.", at[1] if at else "") from None
    for field, value in (("keys", tenant.keys), ("models", tenant.models)):
        if any("," in each for each in _as_list(value or [])):
            raise _Fault(f'Write several {field} as ["a", "b"], not with a comma in one.', field)
    caller = Caller(
        tenant=name,
        is_operator=tenant.operator,
        models=None if tenant.models is None else frozenset(_as_list(tenant.models)),
        policy=TenantPolicy(
            weight=tenant.weight, max_queued=tenant.max_queued, max_running=tenant.max_running
        ),
    )
    return caller, [_digest_of(key) for key in _as_list(tenant.keys)]


def _as_list(value: str | list[str]) -> list[str]:
    return [value] if isinstance(value, str) else value


def _digest_of(key: str) -> bytes:
    if key.lower().startswith("sha256:"):
        if not (digest := _DIGEST.fullmatch(key.lower())):
            raise _Fault("`sha256:` must be followed by 64 hexadecimal digits.", "keys")
        return bytes.fromhex(digest[1])
    if not is_api_key(key):
        raise _Fault(f"A key has {API_KEY_RULE}.", "keys")
    return sha256(key.encode()).digest()


def _line_of(text: str, tenant: str, field: str) -> int:
    """tomllib gives no positions, so this finds the tenant's name, and then its field."""
    position = 0
    for name in filter(None, (tenant, field)):
        start_of_line = rf"""^[ \t]*\[*[ \t]*["']?{re.escape(name)}["']?[ \t]*[\].=]"""
        if found := re.compile(start_of_line, re.MULTILINE).search(text, position):
            position = found.start()
    return text.count("\n", 0, position) + 1
