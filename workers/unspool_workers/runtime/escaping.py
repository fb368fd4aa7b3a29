"""Text on its way to a terminal, a log or a reader of lines stays text, and stays on its line."""

import re

import msgspec

_CONTROLS = re.compile(
    r"[\x00-\x08\x0b-\x1f\x7f-\x9f"  # C0 and C1 controls, but tab and newline
    r"\u2028\u2029"  # where some readers break lines too
    r"\u202a-\u202e\u2066-\u2069"  # the marks that reorder what a line shows
    r"\ud800-\udfff]"  # which stand for undecodable bytes in an argument
)


def printable(text: str) -> str:
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text)


def one_line(text: str) -> str:
    return printable(text).replace("\n", "\\n")


def json_line(value: object) -> str:
    """JSON with the controls that JSON allows escaped too. It still decodes to the same value."""
    text = msgspec.json.encode(value).decode()
    if text.isascii() and "\x7f" not in text:  # a gateway comes here for every chunk
        return text
    return _CONTROLS.sub(lambda found: f"\\u{ord(found[0]):04x}", text)
