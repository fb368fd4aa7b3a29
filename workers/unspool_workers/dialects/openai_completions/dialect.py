"""OpenAI's completions, as a dialect."""

from collections.abc import Sequence
from typing import Any

from unspool_workers.dialects.base import StreamWriter
from unspool_workers.dialects.choices import Outcome
from unspool_workers.dialects.openai_chat.dialect import OpenAiDialect
from unspool_workers.dialects.openai_completions.replies import (
    Completion,
    CompletionWriter,
    completion_of,
)
from unspool_workers.dialects.openai_completions.requests import (
    CompletionRequest,
    read_request,
    request_schemas,
)


class OpenAiCompletions(OpenAiDialect[CompletionRequest]):
    path = "/v1/completions"
    id_prefix = "cmpl-"
    operation_id = "create_completion"
    summary = "Continue or score raw prompts, whole or as a stream."
    request_name = "CompletionRequest"
    reply_type = Completion

    def read_request(self, body: Any) -> CompletionRequest:
        return read_request(body)

    def write_reply(self, request: CompletionRequest, outcomes: Sequence[Outcome]) -> Completion:
        return completion_of(request, outcomes)

    def write_stream(self, request: CompletionRequest, job_id: str) -> StreamWriter:
        return CompletionWriter(request, job_id)

    def request_schemas(self, ref_template: str) -> dict[str, Any]:
        return request_schemas(ref_template)
