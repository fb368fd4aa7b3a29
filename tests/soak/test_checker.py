"""Each of the checker's promises can fail."""

from dataclasses import replace as replace_in

import pytest
from msgspec.structs import replace

from tests.soak import dialects
from tests.soak.checker import Sightings, broken_promises
from tests.soak.jobs import Case
from tests.soak.marathon import leaks_in, leftovers_in
from tests.support.servers import echo_job
from unspool import Content, Failed, Finished, Reasoning, Started, Timings, ToolCallEnd, Usage
from unspool_schemas.results import build_result

CASE = Case(echo_job("hm</think>so"), "hm", "so", "", None, 12, "stop", None)
START, THOUGHT, ANSWER, END = (
    Started("a", "echo", 12),
    Reasoning("hm"),
    Content("so"),
    Finished("stop"),
)
RIGHT = [START, THOUGHT, ANSWER, END]


def sightings(events, tokens=12, versions=(), **changes):
    folded = [event for event in events if not isinstance(event, ToolCallEnd)]
    usage = Usage(completion_tokens=tokens)
    result = build_result(folded, job_id="a", model="echo", usage=usage, metadata={})
    result = replace(result, timings=Timings(0, 1), model_versions=list(versions))
    read = list(enumerate(events))
    seen = Sightings(CASE, read, read, read, result, result, [result], False, True, [9, 9, 9])
    seen.watched = read
    seen.delivered_events = [e for e in events if isinstance(e, Started | ToolCallEnd)]
    vars(seen).update(changes)
    return seen


@pytest.mark.parametrize(
    ("seen", "promises"),
    [
        (sightings(RIGHT), []),
        (sightings([*RIGHT, END]), [1]),
        (sightings(RIGHT, delivered=[None]), [1]),
        (sightings(RIGHT, watched=[]), [2]),
        (sightings(RIGHT, late_result=None), [1]),
        (sightings(RIGHT, resuming=list(enumerate(RIGHT))[1:]), [2]),
        (sightings(RIGHT, late=[]), [2]),
        (sightings(RIGHT, error="it never ended"), [2]),
        (sightings([START, *RIGHT]), [3]),
        (sightings(RIGHT, tokens=13), [3]),
        (sightings([START, THOUGHT, ANSWER, ANSWER, END]), [4]),
        (sightings([START, THOUGHT, ANSWER, ToolCallEnd(0, "c", "note", "{"), END]), [5]),
        (sightings(RIGHT, other_body_was_refused=False), [6]),
        (sightings(RIGHT, cancel_ended_it=True), [7]),
        (sightings([START, Failed("", "too_many_attempts")]), [8]),
        (sightings(RIGHT, expiries=[9, -1, 9]), [8]),
        (sightings([START, Failed("", "model_changed")]), [8]),
        (sightings(RIGHT, strangers_got=[404, 200]), [9]),
        (sightings(RIGHT, case=replace_in(CASE, job=echo_job("", tenant="a"))), [9]),
        (sightings(RIGHT, versions=["v1", "v2"]), [10]),
        (sightings([START, Content("B"), Failed("", "timeout")], versions=["v1"]), [3, 8, 10]),
        (sightings(RIGHT, delivered=[]), [11]),
        (sightings(RIGHT, delivered_events=[]), [11]),
        (sightings(RIGHT, was_missed=True), [11]),
        (sightings(RIGHT, parked={"result": 2}), [11]),
        (sightings(RIGHT, case=replace_in(CASE, job=echo_job("", metadata={"number": 7}))), [11]),
    ],
)
def test_the_checker_names_the_broken_promise(seen, promises):
    assert [number for number, _ in broken_promises(seen)] == promises


def chunk(text):
    return None, {"choices": [{"delta": {"content": text}}]}


WHOLE = [chunk("a"), chunk("b"), (None, "[DONE]")]


@pytest.mark.parametrize(
    ("resumed", "late", "promises"),
    [
        (WHOLE, WHOLE, []),
        ([chunk("a"), *WHOLE], WHOLE, [2, 3]),
        (WHOLE[:2], WHOLE[:2], [2]),
        (WHOLE[1:], WHOLE[1:], [3]),
    ],
)
def test_a_dialects_stream_is_checked_too(resumed, late, promises):
    conversation = dialects.Conversation("/v1/chat/completions", "a", "ab", resumed, late)
    assert [number for number, _ in dialects.broken_promises(conversation)] == promises


def test_memory_that_grows_is_a_leak_and_memory_that_levels_off_is_none():
    samples = [{"steady": min(n, 10) + 50, "leaky": n + 50} for n in range(40)]
    assert [each.split()[5] for each in leaks_in(samples)] == ["leaky"]


async def test_a_job_that_stays_in_redis_is_found(server, client):
    await client.submit(echo_job("Hi"))
    found = " ".join(leftovers_in(server))
    assert "1 `job` keys" in found and "`model` keys" in found  # the job, and its queue
