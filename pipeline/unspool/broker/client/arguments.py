"""Checking the arguments of the client's methods."""

from typing import TypeVar

import msgspec

_T = TypeVar("_T")


def checked(kind: type[_T], name: str, value: object) -> _T:
    """Check an argument against its type and bounds. Raises `ValueError`."""
    try:
        msgspec.json.encode(value)  # which refuses a lone surrogate
        return msgspec.convert(value, kind)
    except (TypeError, ValueError) as error:
        raise ValueError(f"Bad {name}: {error}") from None
