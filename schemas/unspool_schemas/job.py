"""What a producer asks for."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from unspool_schemas import limits
from unspool_schemas.chat import Message, NamedToolChoice, ResponseFormat, StructuredOutputs, Tool

Lane = Literal["interactive", "batch"]
LANES: tuple[Lane, ...] = ("interactive", "batch")

Name = Annotated[str, Meta(min_length=1, max_length=limits.MAX_NAME_LENGTH)]
Count = Annotated[int, Meta(ge=0, le=limits.MAX_TOKENS)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
Stop = Annotated[str, Meta(min_length=1, max_length=limits.MAX_STOP_LENGTH)]
TokenId = Annotated[int, Meta(ge=0, le=limits.MAX_TOKENS)]


class Job(msgspec.Struct, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    """One chat request. `None` means unset. docs/jobs.md explains each field."""

    # OpenAI's
    model: Name
    messages: Annotated[list[Message], Meta(min_length=1)]
    tools: Annotated[list[Tool], Meta(max_length=limits.MAX_TOOLS)] | None = None
    tool_choice: Literal["none", "auto", "required"] | NamedToolChoice | None = None
    parallel_tool_calls: bool | None = None
    response_format: ResponseFormat | None = None
    max_tokens: Annotated[int, Meta(ge=1, le=limits.MAX_TOKENS)] | None = None
    temperature: Annotated[float, Meta(ge=0, le=100)] | None = None
    top_p: Annotated[float, Meta(gt=0, le=1)] | None = None
    stop: Stop | Annotated[list[Stop], Meta(max_length=limits.MAX_STOP_STRINGS)] | None = None
    seed: Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    logit_bias: dict[TokenId, Annotated[float, Meta(ge=-100, le=100)]] | None = None
    metadata: dict[str, Any] | None = None

    # vLLM's
    top_k: Annotated[int, Meta(ge=-1, le=limits.MAX_TOKENS)] | None = None
    min_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    min_tokens: Count | None = None
    repetition_penalty: Annotated[float, Meta(ge=0.01, le=100)] | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    thinking_token_budget: Annotated[int, Meta(ge=-1, le=limits.MAX_TOKENS)] | None = None
    structured_outputs: StructuredOutputs | None = None
    continue_final_message: bool = False
    cache_salt: Annotated[str, Meta(min_length=1, max_length=limits.MAX_SALT_LENGTH)] | None = None

    # unspool's own
    id: str | None = None
    lane: Lane = "interactive"
    timeout: Annotated[float, Meta(gt=0, le=limits.MAX_TIMEOUT)] | None = None
    explain: bool = False
    extra_args: dict[str, Any] | None = None
    reasoning_parser: Name | None = None
    tool_call_parser: Name | None = None

    @classmethod
    def from_openai(cls, body: Mapping[str, Any]) -> "Job":
        """Make a job of a chat request as OpenAI clients send it, or raise `InvalidJob`."""
        from unspool_schemas.openai import job_from_request  # it builds on this module

        return job_from_request(body)

    @property
    def stop_strings(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop or []

    @property
    def offered_tools(self) -> list[Tool]:
        """The tools that the model gets to see."""
        return [] if self.tool_choice == "none" else self.tools or []

    @property
    def forces_a_call(self) -> bool:
        return self.tool_choice == "required" or isinstance(self.tool_choice, dict)

    @property
    def answer_form(self) -> StructuredOutputs | None:
        """The form that the content must take, whichever field asked for it."""
        if self.response_format is None or self.response_format["type"] == "text":
            return self.structured_outputs
        if self.response_format["type"] == "json_object":
            return {"json": {"type": "object"}}
        return {"json": self.response_format["json_schema"]["schema"]}
