"""A job's plan: its prompt and settings, fixed at the first claim and stored beside it.

Whoever continues the job uses the plan as it is. Rendering again could give another prompt, since
templates can hold today's date, and another generator may have other defaults.
"""

import secrets
from hashlib import blake2b

import msgspec

from unspool.parsing.formats import find_formats, markup_of
from unspool.parsing.reasoning import ReasoningFormat
from unspool_schemas import Job
from unspool_schemas.chat import text_of
from unspool_schemas.job_fields import SETTINGS
from unspool_workers.models.base import Model, Prompt, TokenIds, prompt_too_long
from unspool_workers.params import Constraint, ReplyFormat, SamplingParams
from unspool_workers.runtime.errors import JobFailure


class Plan(msgspec.Struct, frozen=True):
    fingerprint: str  # only a model with this fingerprint can continue the job
    prompt: Prompt
    stop_strings: list[str]
    params: SamplingParams
    # The control tokens that appear in the output's text. None, as in older plans, means all.
    shown_control_ids: list[int] | None = None


class _StoredPlan(msgspec.Struct):
    """A plan as it is kept in Redis."""

    fingerprint: str
    prompt_ids: TokenIds
    stop_strings: list[str]
    params: SamplingParams
    shown_control_ids: list[int] | None = None


def make_plan(job: Job, model: Model) -> Plan:
    """Render the prompt and resolve the settings. Raises `JobFailure` if the job cannot run."""
    prompt = _prompt_for(job, model)
    params = _params_for(job, model, prompt)
    return Plan(model.fingerprint, prompt, job.stop_strings, params, _shown_ids(job, model))


def encode_plan(plan: Plan) -> bytes:
    # The echo engine's prompt is the job's own text as bytes, so it is not stored a second time.
    ids = b"" if isinstance(plan.prompt.ids, bytes) else plan.prompt.ids
    return msgspec.json.encode(
        _StoredPlan(plan.fingerprint, ids, plan.stop_strings, plan.params, plan.shown_control_ids)
    )


def decode_plan(data: bytes, job: Job, model: Model, tokens_so_far: int) -> Plan:
    """Read the plan of a begun job. Raises `JobFailure` if this model cannot continue it."""
    stored = msgspec.json.decode(data, type=_StoredPlan)
    is_same_model = stored.fingerprint == model.fingerprint
    is_prompt_left_out = isinstance(stored.prompt_ids, bytes)
    prompt = (
        model.render(job) if is_prompt_left_out and is_same_model else Prompt(stored.prompt_ids)
    )
    room = model.context_length - len(prompt.ids)
    if not is_same_model or room <= tokens_so_far:
        raise JobFailure(
            "model_changed",
            "The job was begun on a model with another tokenizer or a longer context, under the "
            "same name, so it cannot be continued. Submit it again.",
        )
    params = msgspec.structs.replace(stored.params, max_tokens=min(stored.params.max_tokens, room))
    return Plan(stored.fingerprint, prompt, stored.stop_strings, params, stored.shown_control_ids)


def _prompt_for(job: Job, model: Model) -> Prompt:
    prompt = model.render(job)
    if len(prompt.ids) >= model.context_length:
        raise prompt_too_long(f"{len(prompt.ids):,}", model.context_length)
    if isinstance(prompt.ids, list) and max(prompt.ids, default=0) >= model.vocab_size:
        token = model.tokenizer.decode([max(prompt.ids)], skip_special_tokens=False)
        raise JobFailure(
            "invalid_request",
            f"The model has no embedding for the token {token!r}. Take it out of the messages.",
        )
    return prompt


def _params_for(job: Job, model: Model, prompt: Prompt) -> SamplingParams:
    """Take each setting from the job, or else the model's defaults, or else `Setting.default`."""
    if any(token_id >= model.vocab_size for token_id in job.logit_bias or ()):
        raise JobFailure(
            "invalid_request", f"`logit_bias` takes token ids below {model.vocab_size:,}."
        )
    constraint = _constraint(job)
    reply_format = _reply_format(job, model, prompt.text, constraint)
    budget = _thinking_budget(job, reply_format)
    is_shaped = job.answer_form or job.forces_a_call
    if is_shaped and job.continue_final_message and not reply_format.in_reasoning:
        raise JobFailure(
            "invalid_request",
            "A constraint shapes a whole answer, so it cannot go on from the one begun with "
            "`continue_final_message`. Prefill only reasoning, or drop the constraint.",
        )
    settings = dict(model.sampling_defaults)
    settings |= {name: value for name in SETTINGS if (value := getattr(job, name)) is not None}
    room = model.context_length - len(prompt.ids)
    is_seeded = job.seed not in (None, -1)
    settings |= {
        "max_tokens": min(job.max_tokens or room, room),
        "seed": job.seed if is_seeded else secrets.randbits(63),
        "top_k": max(settings.get("top_k", 0), 0),  # -1 and 0 both mean no limit
        "thinking_token_budget": budget,
        "cache_salt": _cache_salt(job),
    }
    return SamplingParams(
        **settings,
        is_seeded=is_seeded,
        stop_token_ids=list(model.stop_token_ids),
        eos_token_id=getattr(model.tokenizer, "eos_token_id", None),
        constraint=constraint,
        reply_format=reply_format,
    )


def _cache_salt(job: Job) -> str | None:
    """Each tenant has its own part of the prefix cache.

    Otherwise `cached_tokens`, or a quick first token, would tell one tenant what another has asked.
    """
    if job.tenant is None:
        return job.cache_salt
    return blake2b(msgspec.json.encode([job.tenant, job.cache_salt]), digest_size=16).hexdigest()


def _thinking_budget(job: Job, reply_format: ReplyFormat) -> int | None:
    budget = job.thinking_token_budget
    if budget == -1 or (budget == 0 and not reply_format.reasoning_parser):
        return None
    if budget is not None and not reply_format.reasoning_parser:
        raise JobFailure(
            "invalid_request",
            "`thinking_token_budget` needs a reasoning format, and none is known for this model. "
            "Set `reasoning_parser`, or leave the budget out.",
        )
    return budget


def _shown_ids(job: Job, model: Model) -> list[int]:
    """The control tokens that a format or a stop string needs to see."""
    formats = (job.reasoning_parser, job.tool_call_parser)
    markup = markup_of(model.reasoning_parser, model.tool_call_parser, *formats)
    needed = " ".join([markup, *job.stop_strings])
    return [token_id for token_id, text in model.control_tokens.items() if text.strip() in needed]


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
        reasoning_name = calls.reasoning_format if calls else None
    return ReplyFormat(
        reasoning_parser=reasoning_name if reasoning else None,
        tool_call_parser=tool_name if calls and job.offered_tools else None,
        chat_template_kwargs=job.chat_template_kwargs,
        in_reasoning=_state_after_prompt(job, prompt, reasoning) if reasoning and prompt else None,
    )


def _state_after_prompt(job: Job, prompt: str, reasoning: ReasoningFormat) -> bool | None:
    """Whether the prompt ends inside reasoning, or None if it does not show.

    Only the prefill and the text just before it are examined, because earlier turns may mention the
    markers.
    """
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
