"""The fields of a job, with their types and bounds. docs/jobs.md explains each one.

A field marked with `Setting` is a sampling setting, and this is its only declaration. It reaches
engines as an attribute of `SamplingParams`, and every engine refuses it until that engine lists it
in its `support`.
"""

from dataclasses import dataclass
from typing import Annotated, Any, Literal, get_type_hints

import msgspec
from msgspec import Meta

from unspool_schemas import limits
from unspool_schemas.chat import Message, NamedToolChoice, ResponseFormat, StructuredOutputs, Tool

Lane = Literal["interactive", "batch"]
LANES: tuple[Lane, ...] = ("interactive", "batch")

Name = Annotated[str, Meta(min_length=1, max_length=limits.MAX_NAME_LENGTH)]
Count = Annotated[int, Meta(ge=0, le=limits.MAX_TOKENS)]
PositiveCount = Annotated[int, Meta(ge=1, le=limits.MAX_TOKENS)]
CountOrOff = Annotated[int, Meta(ge=-1, le=limits.MAX_TOKENS)]
Temperature = Annotated[float, Meta(ge=0, le=100)]
Probability = Annotated[float, Meta(ge=0, le=1)]
PositiveProbability = Annotated[float, Meta(gt=0, le=1)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
PenaltyFactor = Annotated[float, Meta(ge=0.01, le=100)]
Seed = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]
Salt = Annotated[str, Meta(min_length=1, max_length=limits.MAX_SALT_LENGTH)]
Stop = Annotated[str, Meta(min_length=1, max_length=limits.MAX_STOP_LENGTH)]
TokenId = Annotated[int, Meta(ge=0, le=limits.MAX_TOKENS)]
Bias = dict[TokenId, Annotated[float, Meta(ge=-100, le=100)]]


@dataclass(frozen=True, eq=False)
class Setting:
    """Marks a job's field as a sampling setting.

    `default` is the value that an engine gets when the job leaves the field unset. It must be a
    neutral value, because even engines that do not support the setting accept it. With
    `from_model`, a value in the model's generation config replaces that default.
    """

    default: Any
    from_model: bool = False
    gives_details: bool = False  # a job that sets it gets `TokenDetail` events


class JobFields(msgspec.Struct, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    """The data of a `Job`. `None` means unset."""

    # OpenAI's
    model: Name
    messages: Annotated[list[Message], Meta(min_length=1)]
    tools: Annotated[list[Tool], Meta(max_length=limits.MAX_TOOLS)] | None = None
    tool_choice: Literal["none", "auto", "required"] | NamedToolChoice | None = None
    parallel_tool_calls: bool | None = None
    response_format: ResponseFormat | None = None
    max_tokens: Annotated[PositiveCount | None, Setting(limits.MAX_TOKENS)] = None
    temperature: Annotated[Temperature | None, Setting(1.0, from_model=True)] = None
    top_p: Annotated[PositiveProbability | None, Setting(1.0, from_model=True)] = None
    stop: Stop | Annotated[list[Stop], Meta(max_length=limits.MAX_STOP_STRINGS)] | None = None
    seed: Annotated[Seed | None, Setting(0)] = None
    presence_penalty: Annotated[Penalty | None, Setting(0.0, from_model=True)] = None
    frequency_penalty: Annotated[Penalty | None, Setting(0.0, from_model=True)] = None
    logit_bias: Annotated[Bias | None, Setting({})] = None
    metadata: dict[str, Any] | None = None

    # vLLM's
    top_k: Annotated[CountOrOff | None, Setting(0, from_model=True)] = None
    min_p: Annotated[Probability | None, Setting(0.0, from_model=True)] = None
    min_tokens: Annotated[Count | None, Setting(0)] = None
    repetition_penalty: Annotated[PenaltyFactor | None, Setting(1.0, from_model=True)] = None
    chat_template_kwargs: dict[str, Any] | None = None
    thinking_token_budget: Annotated[CountOrOff | None, Setting(None)] = None
    structured_outputs: StructuredOutputs | None = None
    continue_final_message: bool = False
    cache_salt: Annotated[Salt | None, Setting(None)] = None

    # unspool's own
    id: str | None = None
    lane: Lane = "interactive"
    timeout: Annotated[float, Meta(gt=0, le=limits.MAX_TIMEOUT)] | None = None
    queue_timeout: Annotated[float, Meta(gt=0, le=limits.MAX_TIMEOUT)] | None = None
    tenant: str | None = None
    priority: Annotated[int, Meta(ge=-limits.MAX_PRIORITY, le=limits.MAX_PRIORITY)] = 0
    allow_model_change: bool = False
    explain: Annotated[bool, Setting(False, gives_details=True)] = False
    extra_args: Annotated[dict[str, Any] | None, Setting(None)] = None
    reasoning_parser: Name | None = None
    tool_call_parser: Name | None = None

    @property
    def asks_for_details(self) -> bool:
        """Whether the job's events can include a `TokenDetail`, which its result does not hold."""
        return any(
            getattr(self, name) not in (None, setting.default)
            for name, setting in SETTINGS.items()
            if setting.gives_details
        )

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


FIELD_TYPES: dict[str, Any] = get_type_hints(JobFields)  # without their bounds
SETTINGS: dict[str, Setting] = {
    name: mark
    for name, hint in get_type_hints(JobFields, include_extras=True).items()
    for mark in getattr(hint, "__metadata__", ())
    if isinstance(mark, Setting)
}
