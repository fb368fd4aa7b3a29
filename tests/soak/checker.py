"""Whether what was seen of one job keeps the promises. No I/O."""

import json
from dataclasses import dataclass, field

from tests.soak.jobs import MAX_DELIVERIES, STOP, Case, is_poison
from unspool import Cancelled, Failed, Finished, Result


@dataclass
class Sightings:
    """Each reader's list holds pairs of a cursor and an event."""

    case: Case
    live: list = field(default_factory=list)
    resuming: list = field(default_factory=list)
    late: list = field(default_factory=list)
    result: Result | None = None
    late_result: Result | None = None
    delivered: list[Result] = field(default_factory=list)
    cancel_ended_it: bool = False
    other_body_was_refused: bool = False
    expiries: list[int] = field(default_factory=list)  # each key's TTL
    strangers_got: list[int] = field(default_factory=list)  # HTTP statuses for another tenant
    error: str | None = None  # what a call raised, or that it never returned
    watched: list = field(default_factory=list)
    delivered_events: list = field(default_factory=list)  # to the groups on starts and on calls
    parked: dict[str, int] = field(
        default_factory=dict
    )  # each delivery's count, by its group's `on`
    was_missed: bool = False


def broken_promises(seen):
    """Yield the number of each promise that is broken, and how."""
    if seen.error:
        yield 2, seen.error
        return
    events = [event for _, event in seen.live]
    ends = [event for event in events if isinstance(event, Finished | Failed | Cancelled)]
    if len(ends) != 1 or ends != events[-1:]:
        yield 1, f"its terminal events are {ends}"
        return
    if seen.result.status != ends[0].type or seen.late_result != seen.result:
        yield 1, "its result changed, or does not match its terminal event"
    if any(result != seen.result for result in seen.delivered):
        yield 1, "the subscriber group got another result"
    for reader in ("resuming", "late", "watched"):
        if getattr(seen, reader) != seen.live:
            yield 2, f"the {reader} reader saw other events than the live one"
    if len({cursor for cursor, _ in seen.live}) != len(events):
        yield 2, "a cursor came twice"
    if any(event.type == "started" for event in events[1:]):
        yield 3, "it started again"
    yield from _check_text(seen.case, events, seen.result)
    yield from _check_tokens(seen.case.job, events, seen.result)
    if not seen.other_body_was_refused:
        yield 6, "its id was accepted with another body"
    yield from _check_ending(seen, ends[0])
    if len(seen.expiries) != 3 or min(seen.expiries) <= 0:
        yield 8, f"its keys' TTLs are {seen.expiries}"
    if seen.result.tenant != seen.case.job.tenant or set(seen.strangers_got) - {404}:
        yield 9, f"its tenant is {seen.result.tenant}, and another got {seen.strangers_got}"
    yield from _check_versions(seen.case.job, events, seen.result)
    yield from _check_groups(seen, events)


def _check_groups(seen, events):
    """No soak runs for as long as deliveries are kept, so none may be missed."""
    if seen.was_missed:
        yield 11, "a group missed it before its time"
    if any(count != MAX_DELIVERIES for count in seen.parked.values()):
        yield 11, f"it was parked after {seen.parked} deliveries"
    if is_poison(seen.case.job.metadata or {}) and "result" not in seen.parked:
        yield 11, "its poison result was not parked"
    if not seen.delivered and "result" not in seen.parked:
        yield 11, "the group on results did not get it"
    wanted = {event for event in events if event.type in ("started", "tool_call_end")}
    wrong = wanted ^ set(seen.delivered_events)
    if any(event not in wanted or event.type not in seen.parked for event in wrong):
        yield 11, f"the groups on events got {seen.delivered_events}, not {wanted}"


def _check_versions(job, events, result):
    """The version `v2` writes B for b, so the text itself shows which versions wrote it."""
    text = "".join(getattr(event, "text", "") for event in events)
    wrote = {"v2"} if "B" in text else set()
    wrote |= {"another"} if "b" in text else set()
    named = {"v2" if version == "v2" else "another" for version in result.model_versions}
    if not wrote <= named or (len(result.model_versions) > 1 and not job.allow_model_change):
        yield 10, f"it names the versions {result.model_versions}, and its text is {text!r}"


def _check_text(case, events, result):
    def joined(kind):
        return "".join(event.text for event in events if event.type == kind)

    reasoning, content = joined("reasoning"), joined("content")
    if (reasoning, content) != (result.reasoning, result.content):
        yield 2, "its result has other text than its events"
    reasoning, content = reasoning.replace("B", "b"), content.replace("B", "b")
    if result.status == "finished":
        if (reasoning, content) != (case.reasoning, case.content):
            yield 4, f"its text is {reasoning!r}, {content!r}"
        outcome = (result.finish_reason, result.usage.completion_tokens)
        if outcome != (case.finish_reason, case.tokens):
            yield 3, f"it finished with {outcome}"
    elif not (
        # A job that is cut off in a marker, or before a call's name, keeps that piece as text.
        (case.reasoning + "</think>").startswith(reasoning)
        and any((case.content + m).startswith(content) for m in (case.call or STOP, "</tool_call>"))
    ):
        yield 3, f"it was cut off with the text {reasoning!r}, {content!r}"
    calls = [event.arguments for event in events if event.type == "tool_call_end"]
    if calls or result.status == "finished":
        expected = [case.arguments] if case.arguments else []
        if list(map(_decoded, calls)) != expected or "".join(calls) != joined(
            "tool_call_arguments"
        ):
            yield 5, f"its calls have the arguments {calls}"


def _check_tokens(job, events, result):
    """The echo engine's tokens are its prompt's bytes, so each is known."""
    reported = [event for event in events if event.type == "tokens"]
    count = result.usage.completion_tokens if job.return_token_ids else 0
    prompt = job.messages[-1]["content"].encode()
    ids = [token_id for event in reported for token_id in event.ids]
    scored = [entry.id for event in reported for entry in event.logprobs]
    if bytes(ids).replace(b"B", b"b") != prompt[:count] or scored != ids:
        yield 3, f"its {count} tokens were reported as {ids}, and scored as {scored}"
    if [len(e.prompt_logprobs) for e in reported if e.prompt_logprobs] != [len(prompt)][:count]:
        yield 3, "its prompt was not scored exactly once"
    if (result.token_ids or []) != ids:
        yield 2, "its result has other token ids than its events"


def _check_ending(seen, end):
    if isinstance(end, Cancelled) != seen.cancel_ended_it:
        yield 7, f"it ended as {end.type}, and cancel returned {seen.cancel_ended_it}"
    if isinstance(end, Failed):
        timings, timeout = seen.result.timings, seen.case.job.timeout
        was_overdue = timeout and timings.ended_at - timings.submitted_at > timeout - 0.002
        is_invalid = seen.case.finish_reason is None
        lost_its_version = timings.ended_at - (timings.started_at or timings.ended_at) >= 30
        excuses = {"timeout": was_overdue, "invalid_request": is_invalid}
        excuses["model_changed"] = lost_its_version and not seen.case.job.allow_model_change
        if not excuses.get(end.code):
            yield 8, f"it failed through no fault of its own: {end.code}: {end.message}"


def _decoded(text):
    try:
        return json.loads(text.replace("B", "b"))
    except ValueError:
        return None
