"""Decodes untrusted JSON.

Decoding cannot be interrupted, so a text with too many values is refused before it starts.
"""

import json
from typing import Any

from unspool_schemas.json_checks import too_many_values
from unspool_schemas.limits import MAX_DIGITS, MAX_VALUES

_CHUNK_LENGTH = 256 << 10


def read_json(data: bytes | bytearray | str) -> Any:
    """Decode JSON. Raises `InvalidJob` for too many values, or a `ValueError` if it is not JSON."""
    text = data if isinstance(data, str) else data.decode(json.detect_encoding(data))
    if len(text) > MAX_VALUES and has_more_values_than(MAX_VALUES, text):
        raise too_many_values()
    try:
        return _DECODER.decode(text)
    except RecursionError:
        raise ValueError("It is nested too deeply") from None


def _read_integer(digits: str) -> int:
    if len(digits.removeprefix("-")) > MAX_DIGITS:
        raise ValueError(f"It has a number that is too long: the limit is {MAX_DIGITS} digits")
    return int(digits)


# Both hooks are Python functions, because other threads can get the GIL whenever the C decoder
# calls one. Passing `float` itself would not allow that.
_DECODER = json.JSONDecoder(parse_int=_read_integer, parse_float=lambda digits: float(digits))


def has_more_values_than(limit: int, text: str) -> bool:
    """Whether the text certainly holds more than `limit` values, judged without decoding it.

    Outside strings, each comma means one more value, and so does each opening bracket. A value can
    have both, so the two counts are not added. Validation makes the exact count later.
    """
    commas = brackets = 0
    is_in_string = is_escaped = False
    for start in range(0, len(text), _CHUNK_LENGTH):
        chunk = text[start + is_escaped : start + _CHUNK_LENGTH]
        chunk = chunk.replace("\\\\", "").replace('\\"', "")
        pieces = chunk.split('"')
        syntax = "".join(pieces[is_in_string::2])
        commas += syntax.count(",")
        brackets += syntax.count("[") + syntax.count("{")
        if max(commas, brackets) > limit:
            return True
        is_in_string ^= len(pieces) % 2 == 0
        is_escaped = chunk.endswith("\\")
    return False
