"""What the supervisor tells each `unspool serve` that is connected to it, one message a line."""

from typing import Literal

import msgspec


class Message(msgspec.Struct, frozen=True):
    """One message from the supervisor.

    `ready` means that Redis has loaded its data. `serve` logs the text of an `error`. It keeps the
    text of a `failure`, and reports it as its own error when it exits.
    """

    kind: Literal["ready", "error", "failure"]
    text: str = ""

    def line(self) -> bytes:
        return msgspec.json.encode(self) + b"\n"


read_message = msgspec.json.Decoder(Message).decode
