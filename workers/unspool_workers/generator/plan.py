"""A job's plan: its prompt and settings, which the first generator that claims it fixes."""

import secrets
from hashlib import blake2b

import msgspec

from unspool.broker.store.blobs import Blobs, digest_in
from unspool.parsing.families.messages import Messages
from unspool.parsing.formats import find_formats, markup_of
from unspool.parsing.reasoning import ReasoningFormat
from unspool_schemas import Job
from unspool_schemas.chat import text_of
from unspool_schemas.job_fields import SETTINGS
from unspool_schemas.limits import MAX_PROMPT_LOGPROBS
from unspool_workers.models.base import (
    ImageFile,
    Model,
    Prompt,
    prompt_too_long,
)
from unspool_workers.params import Constraint, ReplyFormat, SamplingParams
from unspool_workers.runtime.errors import JobFailure


class Plan(msgspec.Struct, frozen=True):
    fingerprint: str  # only a model with this fingerprint can continue the job
    prompt: Prompt
    stop_strings: list[str]
    params: SamplingParams
    # The control tokens that appear in the output's text. None, as in format 1, means all.
    shown_control_ids: list[int] | None = None
    # These are read from the job again at a takeover, so they are not stored:
    own_stop_ids: list[int] | None = None
    returns_token_ids: bool = False


def make_plan(job: Job, model: Model, expanded: Prompt | None = None) -> Plan:
    """Render the prompt and resolve the settings. Raises `JobFailure` if the job cannot run.

    For a job with images, pass the prompt as the engine has `expanded` it.
    """
    prompt = expanded or model.render(job)
    _check_prompt(job, model, prompt)
    params, shown_ids = _params_for(job, model, prompt), _shown_ids(job, model)
    own = job.stop_token_ids, job.return_token_ids
    return Plan(model.fingerprint, prompt, job.stop_strings, params, shown_ids, *own)


def image_files(job: Job, blobs: Blobs) -> list[ImageFile]:
    return [ImageFile(digest, blobs[digest]) for digest in map(digest_in, job.images)]


def _check_prompt(job: Job, model: Model, prompt: Prompt) -> None:
    if len(prompt.ids) >= model.context_length:
        raise prompt_too_long(f"{len(prompt.ids):,}", model.context_length)
    if job.prompt and not prompt.ids:
        raise JobFailure("invalid_request", "`prompt` has no tokens. Give it some text.")
    if isinstance(prompt.ids, list) and max(prompt.ids, default=0) >= model.vocab_size:
        token = model.tokenizer.decode([max(prompt.ids)], skip_special_tokens=False)
        raise JobFailure(
            "invalid_request",
            f"The model has no embedding for the token {token!r}. Take it out of the messages.",
        )
    if job.prompt_logprobs is not None:
        values = len(prompt.ids) * (job.prompt_logprobs + 1)
        if values > MAX_PROMPT_LOGPROBS:
            raise JobFailure(
                "invalid_request",
                f"`prompt_logprobs` asks for {values:,} values, and the limit is "
                f"{MAX_PROMPT_LOGPROBS:,}. Lower it, or shorten the prompt.",
            )


def _params_for(job: Job, model: Model, prompt: Prompt) -> SamplingParams:
    """Take each setting from the job, or else the model's defaults, or else `Setting.default`."""
    model.check_ids(job.logit_bias or (), "logit_bias")
    model.check_ids(job.stop_token_ids or (), "stop_token_ids")
    constraint = _constraint(job)
    if constraint and job.ignore_eos:
        raise JobFailure(
            "invalid_request",
            "`ignore_eos` cannot go on past the end of a constrained reply. Drop one of the two.",
        )
    ends = () if job.ignore_eos else model.stop_token_ids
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
        "max_tokens": min(settings.get("max_tokens", room), room),
        "seed": job.seed if is_seeded else secrets.randbits(63),
        "top_k": max(settings.get("top_k", 0), 0),  # -1 and 0 both mean no limit
        "thinking_token_budget": budget,
        "cache_salt": _cache_salt(job),
        "stop_token_ids": list(dict.fromkeys([*ends, *(job.stop_token_ids or ())])),
    }
    return SamplingParams(
        **settings,
        is_seeded=is_seeded,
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
    markup = markup_of(*model.formats(), *model.formats(job))
    needed = " ".join([markup, *job.stop_strings])
    return [token_id for token_id, text in model.control_tokens.items() if text.strip() in needed]


def _reply_format(
    job: Job, model: Model, prompt: str, constraint: Constraint | None
) -> ReplyFormat:
    reasoning_name, tool_name = model.formats(job)
    if job.messages:  # a raw prompt has only the formats that its job names
        own_reasoning, own_tools = model.formats()
        reasoning_name, tool_name = reasoning_name or own_reasoning, tool_name or own_tools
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
    if isinstance(calls, Messages) and reasoning_name in (None, "none"):
        reasoning_name = calls.reasoning_format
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
    state = reasoning.state_at_end(prompt.rstrip().removesuffix(prefill))
    return bool(state) if prefill else state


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
