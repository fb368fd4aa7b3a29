"""Is this text one JSON value?"""

import json
import re

_STRING_OR_BRACKET = re.compile(r'("[^"\\]*(?:\\.[^"\\]*)*"?|[\[\]{}])')
_cut_short = re.compile(r'[-+.\w\\]*|"(?:[^"\\]|\\.?)*').fullmatch


def _refuse(constant: str) -> None:
    raise ValueError(constant)


# Python's own limits are not JSON's: it takes NaN, and refuses integers of over 4,300 digits.
# msgspec will not do, because it refuses half a surrogate pair, which JSON allows.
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
    """Whether this has no fault, except in a last word or string that may be cut short."""
    try:
        return not text[_DECODER.raw_decode(text)[1] :].strip()
    except json.JSONDecodeError as error:
        return _cut_short(text, error.pos) is not None
    except ValueError:
        return False
    except RecursionError:
        return True


def _is_deep_json(text: str) -> bool:
    """Check each container on its own, innermost first, with a 0 in place of those inside it."""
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
