"""Reading the lines of a batch's input, each of which is one request."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from hashlib import blake2b
from io import BufferedReader, TextIOWrapper
from typing import Any, NamedTuple

from unspool_schemas import InvalidJob, UnspoolError
from unspool_schemas.identity import key_order_digest
from unspool_schemas.json_text import read_json
from unspool_schemas.limits import MAX_JOB_BYTES, MAX_REQUEST_BYTES
from unspool_workers.dialects.base import ApiRequest, Dialect
from unspool_workers.dialects.openai_chat.dialect import OpenAiChat
from unspool_workers.dialects.openai_completions.dialect import OpenAiCompletions

MAX_LINE_LENGTH = MAX_REQUEST_BYTES + 3 * MAX_JOB_BYTES  # escapes make a line longer than its job
MAX_CUSTOM_ID_LENGTH = 1024
_NOT_STREAMED = {"stream": None, "stream_options": None}
# Only the end of the path is matched, because each provider has its own prefix.
_ROUTE = re.compile(r"(?:^|/)(chat/)?completions/?(?:\?|$)")


class BatchError(UnspoolError):
    """The batch cannot start or go on. The message says what to do."""


@dataclass(frozen=True)
class InputLine:
    line: int  # its number in the file, from 1
    key: str  # a digest of `custom_id` and `body` that ignores the order of JSON keys
    order: str  # a digest of the parts whose key order can change the answer, or empty if none
    custom_id: str | None
    problem: str | None  # why the line cannot be run

    @property
    def row_id(self) -> str:
        """The `id` of this line's output row, by which a resumed run matches rows to lines."""
        return f"{self.key}-{self.order}" if self.order else self.key


class LineRequest(NamedTuple):
    dialect: Dialect[Any]
    request: ApiRequest


def lines_of(file: BufferedReader) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, with their numbers. An overlong line is truncated."""
    text = TextIOWrapper(file, json.detect_encoding(file.peek(4)[:4]), "surrogateescape")
    try:
        for number, line in enumerate(iter(lambda: text.readline(MAX_LINE_LENGTH + 1), ""), 1):
            rest = line
            while rest and not rest.endswith("\n"):
                rest = text.readline(1 << 20)
            line = line.removeprefix("\ufeff")  # concatenated files can each start with a BOM
            if line.strip():
                yield number, line.removesuffix("\n")
    except UnicodeError:
        raise BatchError("The input is not Unicode text. Save it as UTF-8.") from None


def parse_line(number: int, text: str, model: str | None) -> tuple[InputLine, LineRequest | None]:
    """`model` is for a request that names none."""
    custom_id = problem = read = None
    order = ""
    identity: list[Any] = [number, text]
    try:
        fields = _decode(text)
        if "body" not in fields and fields.keys() & {"messages", "prompt"}:
            fields = _wrapped(fields, number)
        if "body" in fields or isinstance(fields.get("custom_id"), str):
            custom_id = _custom_id_in(fields)
        if "body" not in fields:
            raise InvalidJob("It has no request. Give it `messages` or `prompt`, or a `body`.")
        dialect, body = _dialect_for(fields), fields.get("body")
        if not isinstance(body, dict):
            raise InvalidJob("`body` must be a JSON object: the request.")
        if not _is_unicode(text):
            raise InvalidJob("It is not UTF-8 text. Save the file as that.")
        if model and body.get("model") is None:
            body["model"] = model
        identity = [custom_id, body]
        if body.get("model") is None:
            raise InvalidJob("`model` is missing. Add it to the request, or pass --model.")
        read = LineRequest(dialect, dialect.read_request(body | _NOT_STREAMED | {"id": None}))
        order = key_order_digest(read.request.job)
        if body.get("id") is not None:
            raise InvalidJob(
                "A batch chooses its jobs' ids. Leave `id` out, or name it `custom_id`."
            )
    except InvalidJob as error:
        problem = str(error)
    digest = blake2b(json.dumps(identity, sort_keys=True).encode(), digest_size=16).hexdigest()
    return InputLine(number, "batch_req_" + digest, order, custom_id, problem), read


def _wrapped(request: dict[str, Any], number: int) -> dict[str, Any]:
    """Give a bare request the `custom_id` and `body` of a whole line.

    Bare requests often come from tables, so an integer is accepted as the id.
    """
    custom_id = request.pop("custom_id", None)
    if custom_id is None:
        custom_id = f"request-{number}"
    return {"custom_id": str(custom_id) if type(custom_id) is int else custom_id, "body": request}


def _dialect_for(fields: dict[str, Any]) -> Dialect[Any]:
    method, url, body = fields.get("method"), fields.get("url"), fields.get("body")
    route = _ROUTE.search(url) if isinstance(url, str) else None
    if method not in (None, "POST", "post") or not (url is None or route):
        raise InvalidJob(
            "`method` must be POST, and `url` /v1/chat/completions or /v1/completions."
        )
    has_prompt = isinstance(body, dict) and body.get("prompt") is not None
    is_chat = route[1] if route else not has_prompt
    return OpenAiChat() if is_chat else OpenAiCompletions()


def _decode(text: str) -> dict[str, Any]:
    if len(text) > MAX_LINE_LENGTH:
        raise InvalidJob(f"It is over the limit of {MAX_LINE_LENGTH:,} characters.")
    cure = "Each line must be one whole JSON object: a request, or `custom_id` and `body`."
    try:
        fields = read_json(text)
    except json.JSONDecodeError as error:
        raise InvalidJob(f"{error.msg}: column {error.colno}. {cure}") from None
    except ValueError as error:
        raise InvalidJob(str(error).removesuffix(".") + ".") from None
    if not isinstance(fields, dict):
        raise InvalidJob(cure)
    return fields


def _custom_id_in(fields: dict[str, Any]) -> str:
    custom_id = fields.get("custom_id")
    if not (isinstance(custom_id, str) and 0 < len(custom_id) <= MAX_CUSTOM_ID_LENGTH):
        raise InvalidJob(f"`custom_id` must be a string of 1 to {MAX_CUSTOM_ID_LENGTH} characters.")
    if not _is_unicode(custom_id):
        raise InvalidJob("Its `custom_id` is not UTF-8 text. Save the file as that.")
    return custom_id


def _is_unicode(text: str) -> bool:
    """Whether the text has no surrogates.

    `lines_of` reads undecodable bytes as surrogates, so that they fail one line and not the file.
    """
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True
