"""The soak's jobs, each with the answer that it must give. The seed fixes them."""

import json
import random
from dataclasses import dataclass

from unspool import Job

_TOOLS = [{"type": "function", "function": {"name": "note"}}]
_ASKING_FOR_TOKENS = {"return_token_ids": True, "logprobs": 1, "prompt_logprobs": 0}
STOP = "<end>"
TENANTS = 3
MAX_DELIVERIES = 5
_CONVERSATIONS = 150  # a job continues the one that is this many before it, in every other round


@dataclass(frozen=True)
class Case:
    job: Job
    reasoning: str
    content: str
    call: str  # the text of the call that follows the content, if any
    arguments: dict | None
    tokens: int
    finish_reason: str | None  # None: the engine must refuse the job
    cancel_after: float | None


def tenant_name(run, index):
    return f"soak-{run}-{index}"


def is_poison(metadata):
    """No subscriber can store this job's result."""
    return metadata.get("number", 0) % 50 == 7


def make_case(seed, number, *, run, model, size):
    """`size` is the most characters in one part of the answer. `run` keeps ids apart."""
    rng = random.Random(f"{seed}/{number}")

    def words():
        return "x" + "".join(rng.choices("abc<é日🌊", k=rng.randint(size // 4, size))) + "x"

    reasoning, content, call, arguments, reason = words(), words(), "", None, "stop"
    text = f"{reasoning}</think>{content}"
    tokens, fields = len(text.encode()), {}
    match rng.choices(["plain", "call", "stop", "length", "invalid"], [6, 4, 4, 4, 1])[0]:
        case "call":
            arguments, reason = {"text": words()}, "tool_calls"
            call = json.dumps({"name": "note", "arguments": arguments}, ensure_ascii=False)
            call = f"<tool_call>{call}</tool_call>"
            text += call
            tokens, fields = len(text.encode()), {"tools": _TOOLS, "tool_call_parser": "hermes"}
        case "stop":
            text, tokens, fields = text + STOP + words(), tokens + len(STOP), {"stop": STOP}
        case "length":
            text, reason, fields = text + words(), "length", {"max_tokens": tokens}
        case "invalid":
            reason, fields = None, {"logit_bias": {1: 1}}
    history = []
    if number // _CONVERSATIONS % 2:
        earlier = make_case(seed, number - _CONVERSATIONS, run=run, model=model, size=size)
        history = [*earlier.job.messages, {"role": "assistant", "content": earlier.content}]
    job = Job(
        id=f"soak-{run}-{number}",
        model=model,
        messages=[*history, {"role": "user", "content": text}],
        tenant=tenant_name(run, number % TENANTS),
        priority=rng.choice([0, 0, -1, 1]),
        allow_model_change=rng.random() < 0.2,
        reasoning_parser="deepseek_r1",
        lane="batch" if rng.random() < 0.25 else "interactive",
        timeout=rng.uniform(0.05, 2) if rng.random() < 0.06 else None,
        metadata={"number": number},
        **_ASKING_FOR_TOKENS if number % 5 == 0 else {},
        **fields,
    )
    cancel_after = rng.uniform(0, 2) if rng.random() < 0.08 else None
    return Case(job, reasoning, content, call, arguments, tokens, reason, cancel_after)
