"""OpenAI's chat completions, as a dialect."""

from collections.abc import Sequence
from typing import Any

from unspool_workers.dialects.base import Dialect, RequestT, StreamWriter
from unspool_workers.dialects.choices import Outcome
from unspool_workers.dialects.errors import ApiError
from unspool_workers.dialects.openai_chat.errors import ErrorBody, error_body
from unspool_workers.dialects.openai_chat.replies import ChatCompletion, completion_of
from unspool_workers.dialects.openai_chat.requests import ChatRequest, read_request, request_schemas
from unspool_workers.dialects.openai_chat.stream import ChatWriter


class OpenAiDialect(Dialect[RequestT]):
    """A dialect whose errors have OpenAI's shape."""

    error_type = ErrorBody

    def write_error(self, error: ApiError) -> ErrorBody:
        return error_body(error)


class OpenAiChat(OpenAiDialect[ChatRequest]):
    path = "/v1/chat/completions"
    id_prefix = "chatcmpl-"
    resumes_streams = True
    operation_id = "create_chat_completion"
    summary = "Answer a chat request, whole or as a stream."
    request_name = "ChatRequest"
    reply_type = ChatCompletion

    def read_request(self, body: Any) -> ChatRequest:
        return read_request(body)

    def write_reply(self, request: ChatRequest, outcomes: Sequence[Outcome]) -> ChatCompletion:
        return completion_of(request, outcomes)

    def write_stream(self, request: ChatRequest, job_id: str) -> StreamWriter:
        return ChatWriter(request, job_id)

    def request_schemas(self, ref_template: str) -> dict[str, Any]:
        return request_schemas(ref_template)
