"""Reading JSON from outside. Its values are counted first, since decoding cannot be interrupted."""

from typing import Any

import msgspec

from unspool_schemas.limits import MAX_VALUES
from unspool_schemas.shapes import too_many_values

_CHUNK_BYTES = 256 << 10


def read_json(data: bytes | str) -> Any:
    """Raises `InvalidJob` for too many values, and `ValueError` for text that is not JSON."""
    if isinstance(data, str):
        data = data.encode()
    if len(data) > MAX_VALUES and _has_too_many_values(data):
        raise too_many_values()
    try:
        return msgspec.json.decode(data)
    except RecursionError:
        raise ValueError("JSON is nested too deeply") from None


def _has_too_many_values(data: bytes) -> bool:
    """Outside strings, each comma stands for one value, and so does each opening bracket.

    The two kinds overlap, so they are counted apart. Validation makes the exact count later.
    """
    commas = brackets = 0
    is_in_string = is_escaped = False
    for start in range(0, len(data), _CHUNK_BYTES):
        chunk = data[start + is_escaped : start + _CHUNK_BYTES]
        chunk = chunk.replace(b"\\\\", b"").replace(b'\\"', b"")
        pieces = chunk.split(b'"')
        syntax = b"".join(pieces[is_in_string::2])
        commas += syntax.count(b",")
        brackets += syntax.count(b"[") + syntax.count(b"{")
        if max(commas, brackets) > MAX_VALUES:
            return True
        is_in_string ^= len(pieces) % 2 == 0
        is_escaped = chunk.endswith(b"\\")
    return False
