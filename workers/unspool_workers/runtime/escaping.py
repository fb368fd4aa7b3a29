"""Escaping control characters in text for terminals, logs and line-based readers.

Unescaped, they could send commands to a terminal, or split one line into several.
"""

import re

import msgspec

_CONTROLS = re.compile(
    r"[\x00-\x08\x0b-\x1f\x7f-\x9f"  # C0 and C1 controls, except tab and newline
    r"\u2028\u2029"  # Unicode's line and paragraph separators, at which some readers split lines
    r"\u202a-\u202e\u2066-\u2069"  # bidirectional controls, which reorder how a line is shown
    r"\ud800-\udfff]"  # surrogates, which stand for undecodable bytes in a command's argument
)


def printable(text: str) -> str:
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text)


def one_line(text: str) -> str:
    return printable(text).replace("\n", "\\n")


def json_line(value: object) -> str:
    """Encode as one line of JSON, also escaping the control characters that JSON permits raw.

    The result still decodes to the same value.
    """
    text = msgspec.json.encode(value).decode()
    if text.isascii() and "\x7f" not in text:  # fast path: a gateway calls this for every chunk
        return text
    return _CONTROLS.sub(lambda found: f"\\u{ord(found[0]):04x}", text)
