"""OpenAI's Responses, as a dialect. gateway/responses.py has the routes for stored ones."""

from collections.abc import Sequence
from typing import Any

import msgspec

from unspool_workers.dialects.agents import drop_tools_images
from unspool_workers.dialects.base import Abilities, StreamWriter
from unspool_workers.dialects.choices import Outcome
from unspool_workers.dialects.errors import ApiError
from unspool_workers.dialects.openai_chat.dialect import OpenAiDialect
from unspool_workers.dialects.openai_chat.errors import ErrorBody
from unspool_workers.dialects.openai_responses.replies import ResponseObject, error_body
from unspool_workers.dialects.openai_responses.requests import (
    Earlier,
    ResponseRequest,
    ResponsesRequest,
    checked_request,
    read_request,
)
from unspool_workers.dialects.openai_responses.stream import ResponseWriter, response_of


class OpenAiResponses(OpenAiDialect[ResponseRequest]):
    path = "/v1/responses"
    id_prefix = "resp_"
    invites_retries = True
    operation_id = "create_response"
    summary = "Make a response: whole, as a stream, or in the background."
    request_name = "ResponsesRequest"
    reply_type = ResponseObject

    def read_request(self, body: Any) -> ResponseRequest:
        """For a request that refers to no stored response."""
        return read_request(body, checked_request(body), Earlier())

    def fit_to_model(self, request: ResponseRequest, abilities: Abilities) -> None:
        if not abilities.sees_images:
            drop_tools_images(request.job)

    def write_reply(self, request: ResponseRequest, outcomes: Sequence[Outcome]) -> ResponseObject:
        return response_of(request, outcomes[0])

    def write_stream(self, request: ResponseRequest, job_id: str) -> StreamWriter:
        return ResponseWriter(request, job_id)

    def write_error(self, error: ApiError) -> ErrorBody:
        return error_body(error)

    def request_schemas(self, ref_template: str) -> dict[str, Any]:
        return msgspec.json.schema_components([ResponsesRequest], ref_template=ref_template)[1]
