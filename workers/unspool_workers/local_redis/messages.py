"""What the supervisor tells each `unspool serve` that is connected to it, one message a line."""

from typing import Literal

import msgspec


class Message(msgspec.Struct, frozen=True):
    """`ready`: Redis has loaded its data. `error`: to be logged. `failure`: to exit with."""

    kind: Literal["ready", "error", "failure"]
    text: str = ""

    def line(self) -> bytes:
        return msgspec.json.encode(self) + b"\n"


read_message = msgspec.json.Decoder(Message).decode
