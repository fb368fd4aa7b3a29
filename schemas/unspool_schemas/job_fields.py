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
from unspool_schemas.chat import (
    ImageUrl,
    Message,
    NamedToolChoice,
    ResponseFormat,
    StructuredOutputs,
    Tool,
    images_of,
)
from unspool_schemas.describing import about
from unspool_schemas.given import Accepting, GivenFormat, GivenOutputs, GivenTools

Lane = Literal["interactive", "batch"]
LANES: tuple[Lane, ...] = ("interactive", "batch")

Name = Annotated[str, Meta(min_length=1, max_length=limits.MAX_NAME_LENGTH)]
Count = Annotated[int, Meta(ge=0, le=limits.MAX_TOKENS)]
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
Alternatives = Annotated[int, Meta(ge=0, le=limits.MAX_LOGPROBS)]
Bias = dict[TokenId, Annotated[float, Meta(ge=-100, le=100)]]
Tools = Annotated[list[Tool], Meta(max_length=limits.MAX_TOOLS)]

# The default of an `Accepting` field. Type checkers would take a plain None for the field itself.
_NONE: Any = None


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
    model: Annotated[Name, about("The name that a generator serves.")]
    messages: Annotated[list[Message], about("The conversation so far.")] = []
    prompt: Annotated[
        str | list[TokenId] | None,
        about("Text or token ids to continue, in place of `messages`. No template applies."),
    ] = None
    tools: Annotated[
        Accepting[Tools | None, GivenTools], about("The tools that the model may call.")
    ] = _NONE
    tool_choice: Annotated[
        Literal["none", "auto", "required"] | NamedToolChoice | None,
        about("Whether the model may or must call a tool, or which one. Unset means `auto`."),
    ] = None
    parallel_tool_calls: Annotated[
        bool | None, about("If false, only the first call is reported.")
    ] = None
    response_format: Annotated[
        Accepting[ResponseFormat | None, GivenFormat], about("The form that the answer must take.")
    ] = _NONE
    max_tokens: Annotated[
        Count | None,
        Setting(limits.MAX_TOKENS),
        about("The most tokens to write, reasoning included. 0 needs `prompt_logprobs`."),
    ] = None
    temperature: Annotated[
        Temperature | None,
        Setting(1.0, from_model=True),
        about("How random sampling is; 0 is greedy."),
    ] = None
    top_p: Annotated[
        PositiveProbability | None,
        Setting(1.0, from_model=True),
        about("Sample from the likeliest tokens whose probabilities add up to this."),
    ] = None
    stop: Annotated[
        Stop | Annotated[list[Stop], Meta(max_length=limits.MAX_STOP_STRINGS)] | None,
        about("The output ends just before the first match in the answer."),
    ] = None
    seed: Annotated[Seed | None, Setting(0), about("Makes sampling repeatable; -1 for none.")] = (
        None
    )
    presence_penalty: Annotated[
        Penalty | None,
        Setting(0.0, from_model=True),
        about("Lowers the logit of each token already written, once."),
    ] = None
    frequency_penalty: Annotated[
        Penalty | None,
        Setting(0.0, from_model=True),
        about("Lowers a token's logit for each time that it was written."),
    ] = None
    logit_bias: Annotated[
        Bias | None, Setting({}), about("Token ids, each with a number to add to its logit.")
    ] = None
    logprobs: Annotated[
        Alternatives | None,
        Setting(None),
        about("Asks for each output token's logprob, and for this many of the likeliest tokens."),
    ] = None
    metadata: Annotated[
        dict[str, Any] | None, about("Comes back in the result. The model never sees it.")
    ] = None

    # vLLM's
    top_k: Annotated[
        CountOrOff | None,
        Setting(0, from_model=True),
        about("Sample from this many tokens; 0 or -1 for no limit."),
    ] = None
    min_p: Annotated[
        Probability | None,
        Setting(0.0, from_model=True),
        about("Skip tokens below this share of the top token's probability."),
    ] = None
    min_tokens: Annotated[
        Count | None, Setting(0), about("No stop token or stop string ends the output earlier.")
    ] = None
    repetition_penalty: Annotated[
        PenaltyFactor | None,
        Setting(1.0, from_model=True),
        about("Above 1, makes tokens of the prompt and the output less likely."),
    ] = None
    chat_template_kwargs: Annotated[
        dict[str, Any] | None, about("Variables for the chat template, such as `enable_thinking`.")
    ] = None
    thinking_token_budget: Annotated[
        CountOrOff | None, Setting(None), about("The most tokens of reasoning; -1 for no limit.")
    ] = None
    structured_outputs: Annotated[
        Accepting[StructuredOutputs | None, GivenOutputs],
        about("A schema, a pattern or a list of choices for the answer."),
    ] = _NONE
    continue_final_message: Annotated[
        bool, about("Continue the last message, which must be the assistant's.")
    ] = False
    cache_salt: Annotated[
        Salt | None,
        Setting(None),
        about("A secret. Only jobs with the same one share cached prompts."),
    ] = None
    prompt_logprobs: Annotated[
        Alternatives | None, Setting(None), about("The same as `logprobs`, for the prompt.")
    ] = None
    return_token_ids: Annotated[bool, about("Asks for the prompt's and the output's ids.")] = False
    ignore_eos: Annotated[bool, Setting(False), about("Go on past the model's end token.")] = False
    stop_token_ids: Annotated[
        Annotated[list[TokenId], Meta(max_length=limits.MAX_STOP_TOKENS)] | None,
        Setting([]),
        about("More tokens that end the output. They are not part of its text."),
    ] = None

    # unspool's own
    id: Annotated[
        str | None, about("Submitting the same id and body again does nothing. Random if unset.")
    ] = None
    lane: Annotated[Lane, about("Batch jobs give way to interactive ones.")] = "interactive"
    timeout: Annotated[
        Annotated[float, Meta(gt=0, le=limits.MAX_TIMEOUT)] | None,
        about("Seconds from submission in which the job must end. Seven days if unset."),
    ] = None
    queue_timeout: Annotated[
        Annotated[float, Meta(gt=0, le=limits.MAX_TIMEOUT)] | None,
        about("Seconds from submission in which a generator must take the job."),
    ] = None
    tenant: Annotated[str | None, about("Whose job it is. At a gateway, the API key decides.")] = (
        None
    )
    priority: Annotated[
        int,
        Meta(ge=-limits.MAX_PRIORITY, le=limits.MAX_PRIORITY),
        about("Among one tenant's waiting jobs in one lane, lower starts first."),
    ] = 0
    allow_model_change: Annotated[
        bool, about("Whether a begun job may continue on another version of its model.")
    ] = False
    explain: Annotated[
        bool,
        Setting(False, gives_details=True),
        about("Asks for `enforcement` events, where a constraint overrode the model."),
    ] = False
    extra_args: Annotated[dict[str, Any] | None, Setting(None), about("For logits processors.")] = (
        None
    )
    reasoning_parser: Annotated[
        Name | None, about("A reasoning format's name, or `none`. The generator's if unset.")
    ] = None
    tool_call_parser: Annotated[
        Name | None, about("A tool format's name, or `none`. The generator's if unset.")
    ] = None

    @property
    def asks_for_details(self) -> bool:
        """Whether the job's events can include a `TokenDetail`, which its result does not hold."""
        return any(
            getattr(self, name) not in (None, setting.default)
            for name, setting in SETTINGS.items()
            if setting.gives_details
        )

    @property
    def asks_for_tokens(self) -> bool:
        """Whether the job gets `Tokens` events."""
        return self.return_token_ids or (self.logprobs, self.prompt_logprobs) != (None, None)

    @property
    def images(self) -> list[ImageUrl]:
        return [image for message in self.messages for image in images_of(message)]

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
