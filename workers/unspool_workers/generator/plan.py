"""A job's plan: its prompt and settings, fixed at the first claim and stored beside it.

Whoever continues the job uses the plan as it is. Rendering again could give another prompt, since
templates can hold today's date, and another generator may have other defaults.
"""

import secrets

import msgspec

from unspool.parsing.formats import find_formats, markup_of
from unspool.parsing.reasoning import ReasoningFormat
from unspool_schemas import Job
from unspool_schemas.chat import text_of
from unspool_workers.models.base import Model, TokenIds, prompt_too_long
from unspool_workers.params import Constraint, ReplyFormat, SamplingParams
from unspool_workers.runtime.errors import JobFailure

_COPIED_FIELDS = (
    "temperature", "top_p", "top_k", "min_p", "min_tokens", "presence_penalty",
    "frequency_penalty", "repetition_penalty", "logit_bias", "extra_args", "explain",
    "cache_salt",
)  # fmt: skip


class Plan(msgspec.Struct, frozen=True):
    fingerprint: str
    prompt_ids: TokenIds
    stop_strings: list[str]
    params: SamplingParams
    shown_control_ids: list[int] | None = None  # the others have no text. None shows them all.


def make_plan(job: Job, model: Model) -> Plan:
    prompt = model.render(job)
    room = model.context_length - len(prompt.ids)
    if room <= 0:
        raise prompt_too_long(f"{len(prompt.ids):,}", model.context_length)
    if isinstance(prompt.ids, list) and max(prompt.ids, default=0) >= model.vocab_size:
        token = model.tokenizer.decode([max(prompt.ids)], skip_special_tokens=False)
        raise JobFailure(
            "invalid_request",
            f"The model has no embedding for the token {token!r}. Take it out of the messages.",
        )
    if any(token_id >= model.vocab_size for token_id in job.logit_bias or ()):
        raise JobFailure(
            "invalid_request", f"`logit_bias` takes token ids below {model.vocab_size:,}."
        )
    constraint = _constraint(job)
    reply_format = _reply_format(job, model, prompt.text, constraint)
    budget = job.thinking_token_budget
    if budget == -1 or (budget == 0 and not reply_format.reasoning_parser):
        budget = None
    if budget is not None and not reply_format.reasoning_parser:
        raise JobFailure(
            "invalid_request",
            "`thinking_token_budget` needs a reasoning format, and none is known for this model. "
            "Set `reasoning_parser`, or leave the budget out.",
        )
    is_shaped = job.answer_form or job.forces_a_call
    if is_shaped and job.continue_final_message and not reply_format.in_reasoning:
        raise JobFailure(
            "invalid_request",
            "A constraint shapes a whole answer, so it cannot go on from the one begun with "
            "`continue_final_message`. Prefill only reasoning, or drop the constraint.",
        )
    settings = dict(model.sampling_defaults)
    settings |= {
        name: value for name in _COPIED_FIELDS if (value := getattr(job, name)) is not None
    }
    is_seeded = job.seed not in (None, -1)
    settings["seed"] = job.seed if is_seeded else secrets.randbits(63)
    settings["top_k"] = max(settings.get("top_k", 0), 0)
    params = SamplingParams(
        **settings,
        is_seeded=is_seeded,
        max_tokens=min(job.max_tokens or room, room),
        stop_token_ids=list(model.stop_token_ids),
        thinking_token_budget=budget,
        constraint=constraint,
        reply_format=reply_format,
    )
    return Plan(model.fingerprint, prompt.ids, job.stop_strings, params, _shown_ids(job, model))


def _shown_ids(job: Job, model: Model) -> list[int]:
    """The control tokens that a format or a stop string needs to see."""
    formats = (job.reasoning_parser, job.tool_call_parser)
    markup = markup_of(model.reasoning_parser, model.tool_call_parser, *formats)
    needed = " ".join([markup, *job.stop_strings])
    return [token_id for token_id, text in model.control_tokens.items() if text.strip() in needed]


def encode_plan(plan: Plan) -> bytes:
    """A prompt of bytes is only the job's own text, so it is not stored a second time."""
    if isinstance(plan.prompt_ids, bytes):
        plan = msgspec.structs.replace(plan, prompt_ids=b"")
    return msgspec.json.encode(plan)


def stored_plan(data: bytes, job: Job, model: Model, tokens_so_far: int) -> Plan:
    plan = msgspec.json.decode(data, type=Plan)
    if isinstance(plan.prompt_ids, bytes) and plan.fingerprint == model.fingerprint:
        plan = msgspec.structs.replace(plan, prompt_ids=model.render(job).ids)
    room = model.context_length - len(plan.prompt_ids)
    if plan.fingerprint != model.fingerprint or room <= tokens_so_far:
        raise JobFailure(
            "model_changed",
            "The job was begun on a model with another tokenizer or a longer context, under the "
            "same name, so it cannot be continued. Submit it again.",
        )
    params = msgspec.structs.replace(plan.params, max_tokens=min(plan.params.max_tokens, room))
    return msgspec.structs.replace(plan, params=params)


def _reply_format(
    job: Job, model: Model, prompt: str, constraint: Constraint | None
) -> ReplyFormat:
    reasoning_name = job.reasoning_parser or model.reasoning_parser
    tool_name = job.tool_call_parser or model.tool_call_parser
    needs_a_grammar = constraint and constraint.tools
    if job.offered_tools and (tool_name is None or (tool_name == "none" and needs_a_grammar)):
        raise JobFailure(
            "invalid_request",
            "The job has tools, but no tool format is known for this model. Set the job's "
            "`tool_call_parser`, or start the generator with --tool-call-parser.",
        )
    try:
        reasoning, calls = find_formats(reasoning_name, tool_name)
    except ValueError as error:
        raise JobFailure("invalid_request", str(error)) from None
    if reasoning and reasoning_name in (None, "none"):
        reasoning_name = "openai_gptoss"  # which its tool format implies
    return ReplyFormat(
        reasoning_parser=reasoning_name if reasoning else None,
        tool_call_parser=tool_name if calls and job.offered_tools else None,
        chat_template_kwargs=job.chat_template_kwargs,
        in_reasoning=_state_after_prompt(job, prompt, reasoning) if reasoning and prompt else None,
    )


def _state_after_prompt(job: Job, prompt: str, reasoning: ReasoningFormat) -> bool | None:
    """Only the reply's own beginning counts: earlier turns may mention the markers."""
    prefill = text_of(job.messages[-1]).strip() if job.continue_final_message else ""
    if (state := reasoning.state_after(prefill)) is not None:
        return state
    before = prompt.rstrip().removesuffix(prefill).rstrip()
    if before.endswith(reasoning.opener.rstrip()):
        return True
    return False if prefill or before.endswith(reasoning.closer) else None


def _constraint(job: Job) -> Constraint | None:
    tools = job.offered_tools
    if isinstance(job.tool_choice, dict):
        tools = [t for t in tools if t["function"]["name"] == job.tool_choice["function"]["name"]]
    if not (
        job.answer_form or job.forces_a_call or any(t["function"].get("strict") for t in tools)
    ):
        return None
    return Constraint(
        answer=job.answer_form,
        tools=tools,
        forces_a_call=job.forces_a_call,
        allows_many_calls=job.parallel_tool_calls is not False
        and not isinstance(job.tool_choice, dict),
    )
