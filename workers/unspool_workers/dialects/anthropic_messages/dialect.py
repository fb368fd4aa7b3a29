"""Anthropic's Messages, as a dialect."""

from collections.abc import Sequence
from typing import Any

import msgspec

from unspool_workers.dialects.agents import drop_tools_images
from unspool_workers.dialects.anthropic_messages.replies import (
    MessageReply,
    MessagesError,
    error_body,
    message_of,
)
from unspool_workers.dialects.anthropic_messages.requests import (
    MessageRequest,
    MessagesRequest,
    read_request,
)
from unspool_workers.dialects.anthropic_messages.stream import MessageWriter
from unspool_workers.dialects.base import Abilities, Dialect, StreamWriter
from unspool_workers.dialects.choices import Outcome
from unspool_workers.dialects.errors import ApiError

_OVERLOADED = 529


class AnthropicMessages(Dialect[MessageRequest]):
    path = "/v1/messages"
    id_prefix = "msg_"
    invites_retries = True
    operation_id = "create_message"
    summary = "Answer a request of Anthropic's Messages API, whole or as a stream."
    request_name = "MessagesRequest"
    reply_type = MessageReply
    error_type = MessagesError

    def read_request(self, body: Any) -> MessageRequest:
        return read_request(body)

    def fit_to_model(self, request: MessageRequest, abilities: Abilities) -> None:
        job = request.job
        if not abilities.sees_images:
            drop_tools_images(job)
        reasons = job.reasoning_parser != "none" if job.reasoning_parser else abilities.reasons
        if reasons and request.if_it_reasons:
            job.chat_template_kwargs = request.if_it_reasons | (job.chat_template_kwargs or {})

    def write_reply(self, request: MessageRequest, outcomes: Sequence[Outcome]) -> MessageReply:
        return message_of(request, outcomes[0].result)

    def write_stream(self, request: MessageRequest, job_id: str) -> StreamWriter:
        return MessageWriter(request, job_id)

    def write_error(self, error: ApiError) -> MessagesError:
        return error_body(error)

    def status_of(self, error: ApiError) -> int:
        return _OVERLOADED if error.status == 503 else error.status

    def request_schemas(self, ref_template: str) -> dict[str, Any]:
        return msgspec.json.schema_components([MessagesRequest], ref_template=ref_template)[1]
