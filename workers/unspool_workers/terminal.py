"""Text on its way to a terminal or a log stays text."""

import re

import msgspec

# C0 and C1 controls but tab and newline, the marks that reorder what a line shows, and the lone
# surrogates that stand for undecodable bytes in an argument.
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text)


def json_line(value: object) -> str:
    """JSON with the controls that JSON allows escaped too. It still decodes to the same value."""
    text = msgspec.json.encode(value).decode()
    return _CONTROLS.sub(lambda found: f"\\u{ord(found[0]):04x}", text)
