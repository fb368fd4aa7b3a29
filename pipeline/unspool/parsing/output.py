"""The output side of a scanner: the sinks that turn text into events."""

import os
from base64 import b32encode
from hashlib import blake2b
from json.encoder import encode_basestring

from unspool.parsing.json_check import is_json
from unspool.parsing.patterns import Markers
from unspool.parsing.tape import Shortcut, Sink
from unspool_schemas import (
    Content,
    Event,
    Reasoning,
    ToolCallArguments,
    ToolCallEnd,
    ToolCallStart,
)

# Framing is whitespace beside a marker, and is dropped. A run longer than this is kept as text.
MAX_FRAMING = 256


class Field(Sink):
    """Reasoning or content. Whitespace at either end is dropped where it touches a marker."""

    def __init__(self, kind: type[Reasoning | Content], events: list[Event]) -> None:
        self._kind = kind
        self._events = events
        self._held = ""  # trailing whitespace, until it is known what follows
        self._begun = False
        self._leads = ("", "")
        self.at_marker = False  # only whitespace was written since the last marker

    def write(self, text: str) -> None:
        text = self._held + text
        if not self._begun:
            body = text.lstrip()
            space = text[: len(text) - len(body)]
            self._begun = bool(body) or len(space) > MAX_FRAMING
            if body and self.at_marker and len(space) <= MAX_FRAMING:
                # The first line's indentation belongs to the text.
                text = space.rpartition("\n")[2] + body if "\n" in space else body
        if end := len(text.rstrip()):
            self.at_marker = False
        end = max(end, len(text) - MAX_FRAMING)
        self._held = text[end:]
        if end:
            self._events.append(self._kind(text[:end]))

    def shortcut(self, markers: Markers) -> Shortcut:
        self._leads = markers.leads
        return self._pass_on

    def _pass_on(self, text: str) -> list[Event] | None:
        first, second = self._leads
        if first in text or second in text:
            return None
        if self.at_marker or not self._begun:
            if not text.isspace() or len(held := self._held + text) > MAX_FRAMING:
                return None
            self._held = held
            return []
        if self._held:
            text = self._held + text
        body = text.rstrip()
        if body is text and body:  # nothing was stripped
            self._held = ""
            return [self._kind(text)]
        if len(text) - len(body) > MAX_FRAMING:
            return None
        self._held = text[len(body) :]
        return [self._kind(body)] if body else []

    def close(self) -> None:
        if self._held and not self.at_marker:
            self._events.append(self._kind(self._held))
        self._held = ""


class EventWriter(Sink):
    """Collects a reply's events. `write` appends to the arguments of the open call."""

    def __init__(self, call_id_seed: str | None) -> None:
        self.events: list[Event] = []
        self.reasoning = Field(Reasoning, self.events)
        self.content = Field(Content, self.events)
        self.index = -1  # the index of the latest call
        self.arguments: list[str] = []
        self.has_whole_call = False
        self.seed = os.urandom(8).hex() if call_id_seed is None else call_id_seed
        self._id = self._name = ""

    def start_call(self, name: str, call_id: str | None = None) -> None:
        self.content.at_marker = True
        self.index += 1
        self._id, self._name = call_id or "call_" + self._digest(self.index).hex(), name
        self.arguments = []
        self.events.append(ToolCallStart(self.index, self._id, name))

    def short_id(self) -> str:
        """An id of nine letters and digits, for the call that will start next."""
        return b32encode(self._digest(self.index + 1))[:9].decode()

    def write(self, text: str) -> None:
        self.arguments.append(text)
        self.events.append(ToolCallArguments(self.index, text))

    def end_call(self, is_checked: bool = False) -> None:
        """End the open call, unless its arguments are not a JSON object.

        `is_checked` says that the caller has already validated the arguments.
        """
        if not self.arguments:
            self.write("{}")
        arguments = "".join(self.arguments)
        if is_checked or (arguments[0] == "{" and is_json(arguments)):
            self.has_whole_call = True
            self.events.append(ToolCallEnd(self.index, self._id, self._name, arguments))

    def _digest(self, index: int) -> bytes:
        return blake2b(f"{self.seed}/{index}".encode(), digest_size=12).digest()


class StringBody(Sink):
    """Escapes raw text, and writes it into a JSON string that is open in a call's arguments."""

    def __init__(self, output: EventWriter) -> None:
        self._output = output

    def write(self, text: str) -> None:
        self._output.write(encode_basestring(text)[1:-1])

    def shortcut(self, markers: Markers) -> Shortcut:
        index, arguments = self._output.index, self._output.arguments
        first, second = markers.leads

        def pass_on(text: str) -> list[Event] | None:
            if first in text or second in text or not text:
                return None
            if '"' in text or "\\" in text or not text.isprintable():
                text = encode_basestring(text)[1:-1]
            arguments.append(text)
            return [ToolCallArguments(index, text)]

        return pass_on
