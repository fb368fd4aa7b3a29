"""Checks of whether a text is one JSON value, or the start of one."""

import json
import re

_STRING_OR_BRACKET = re.compile(r'("[^"\\]*(?:\\.[^"\\]*)*"?|[\[\]{}])')
_cut_short = re.compile(r'[-+.\w\\]*|"(?:[^"\\]|\\.?)*').fullmatch


def _refuse(constant: str) -> None:
    raise ValueError(constant)


# By default, Python's decoder accepts NaN, which is not JSON, and refuses integers of over 4,300
# digits, which are. The two hooks correct that. msgspec cannot be used instead, because it refuses
# half a surrogate pair, which JSON allows.
_DECODER = json.JSONDecoder(parse_constant=_refuse, parse_int=float)


def is_json(text: str) -> bool:
    try:
        _DECODER.decode(text)
    except ValueError:
        return False
    except RecursionError:
        return _is_deep_json(text)
    return True


def may_become_json(text: str) -> bool:
    """Whether this is valid JSON so far. Its last word or string may be unfinished."""
    try:
        return not text[_DECODER.raw_decode(text)[1] :].strip()
    except json.JSONDecodeError as error:
        return _cut_short(text, error.pos) is not None
    except ValueError:
        return False
    except RecursionError:
        return True


def _is_deep_json(text: str) -> bool:
    """`is_json` for text that is nested too deeply for Python's decoder.

    Each container is checked on its own, innermost first, and is then replaced by a 0.
    """
    containers: list[list[str]] = [[]]
    for piece in _STRING_OR_BRACKET.split(text):
        if piece in ("[", "{"):
            containers.append([])
        containers[-1].append(piece)
        if piece in ("]", "}"):
            if len(containers) == 1 or not is_json("".join(containers.pop())):
                return False
            containers[-1].append(" 0 ")
    return len(containers) == 1 and is_json("".join(containers[0]))
