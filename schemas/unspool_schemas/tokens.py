"""What generators write and parsers read: an opening, any number of deltas, and a closing.

A job that ends before it starts has only the closing. Records are msgpack arrays, so a new field
goes last and has a default.
"""

from typing import Literal

import msgspec

from unspool_schemas.events import TokenDetail, Tokens


class _Record(msgspec.Struct, frozen=True, array_like=True, omit_defaults=True, gc=False):
    pass


class Opening(_Record, frozen=True, tag="open"):
    """A job's first record: the prompt's length, and the arguments for its `Parser`."""

    prompt_tokens: int
    reasoning_parser: str | None = None
    tool_call_parser: str | None = None
    in_reasoning: bool | None = None
    closer_is_token: bool = False
    answer_or_calls: bool = False


class Delta(_Record, frozen=True, tag="d"):
    """New token ids and their text.

    `text` can lag behind `ids`. An unfinished character, or text that may begin a stop string, is
    held back for a later delta.
    """

    ids: list[int]
    text: str
    reasoning_tokens: int = 0  # in the whole output so far
    closer_at: int | None = None  # where in `text` the reasoning closer's token starts
    details: tuple[TokenDetail | Tokens, ...] = ()  # events that the parser only passes on


class Closing(_Record, frozen=True, tag="close"):
    status: Literal["finished", "failed", "cancelled"]
    reason: str = ""  # the finish reason, or the failure's code
    message: str = ""  # the failure's message, or the reason for a cancel
    cached_tokens: int = 0
    stop_reason: str | int | None = None


TokenRecord = Opening | Delta | Closing

encode_record = msgspec.msgpack.Encoder().encode
decode_record = msgspec.msgpack.Decoder(TokenRecord).decode


def token_count(record: TokenRecord) -> int:
    return len(record.ids) if isinstance(record, Delta) else 0
