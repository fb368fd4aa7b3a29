"""Events, token records and results keep their wire form."""

import json

import msgspec
import pytest

import unspool_schemas
from tests.support.corpus import fold
from tests.support.jobs import encode_job
from unspool import (
    Cancelled,
    Content,
    Enforcement,
    Failed,
    Finished,
    Job,
    Reasoning,
    Result,
    Started,
    Timings,
    TokenChoice,
    ToolCallArguments,
    ToolCallEnd,
    ToolCallStart,
    Usage,
)
from unspool_schemas import Tokens
from unspool_schemas.events import decode_events
from unspool_schemas.job import decode_job
from unspool_schemas.tokens import Closing, Delta, Opening, decode_record, encode_record

CHOICE = TokenChoice("a", 1, 0.5)
EVENTS = {
    "started": (Started("j", "m", 3), ["job_id", "model", "prompt_tokens"]),
    "reasoning": (Reasoning("a"), ["text"]),
    "content": (Content("a"), ["text"]),
    "tool_call_start": (ToolCallStart(0, "c", "tide"), ["index", "id", "name"]),
    "tool_call_arguments": (ToolCallArguments(0, "{}"), ["index", "text"]),
    "tool_call_end": (ToolCallEnd(0, "c", "tide", "{}"), ["index", "id", "name", "arguments"]),
    "enforcement": (Enforcement(0, CHOICE, CHOICE), ["position", "generated", "leading"]),
    "finished": (
        Finished("stop", Usage(prompt_tokens=1)),
        ["finish_reason", "usage", "stop_reason"],
    ),
    "tokens": (Tokens([1], None), ["ids", "logprobs"]),
    "failed": (Failed("Late.", "timeout"), ["message", "code"]),
    "cancelled": (Cancelled(), []),
}


@pytest.mark.parametrize("name", EVENTS)
def test_each_event_keeps_its_wire_form_and_skips_unknown_fields(name):
    event, fields = EVENTS[name]
    wire = msgspec.to_builtins(event)
    assert (event.type, wire["type"], list(wire)) == (name, name, ["type", *fields])
    assert type(event).__name__ in unspool_schemas.__all__
    assert decode_events(json.dumps([wire | {"later": [1]}]).encode()) == [event]


def test_an_unknown_event_type_keeps_its_place():
    data = b'[{"type":"logprobs","text":5},{"type":"failed","message":"m","code":"later"}]'
    assert decode_events(data) == [None, Failed("m", "later")]


def test_a_damaged_event_of_a_known_type_is_not_skipped():
    with pytest.raises(msgspec.ValidationError, match="text"):
        decode_events(b'[{"type":"content"}]')


def test_token_records_skip_fields_from_a_later_version():
    for record in (Opening(1, "qwen3", "hermes", True, True), Closing("failed", "a", "b", 1)):
        later = [*msgspec.msgpack.decode(encode_record(record)), "later"]
        assert decode_record(msgspec.msgpack.encode(later)) == record
    assert decode_record(msgspec.msgpack.encode(["d", [1], "a"])) == Delta([1], "a")


def test_to_message_keeps_reasoning_and_whole_calls_and_fits_the_next_job():
    result = fold(
        [
            Reasoning("Look "),
            Reasoning("it up."),
            ToolCallStart(0, "a", "tide"),
            ToolCallArguments(0, '{"port": 1}'),
            ToolCallEnd(0, "a", "tide", '{"port": 1}'),
            ToolCallStart(1, "b", "tide"),
            ToolCallArguments(1, '{"po'),
            Finished("length"),
        ]
    )
    message = result.to_message()
    assert [call.arguments for call in result.tool_calls] == ['{"port": 1}', '{"po']
    function = {"name": "tide", "arguments": '{"port": 1}'}
    assert message == {
        "role": "assistant",
        "content": "",
        "reasoning": "Look it up.",
        "tool_calls": [{"id": "a", "type": "function", "function": function}],
    }
    assert decode_job(encode_job(Job(model="m", messages=[message]))).messages == [message]
    assert Job.from_openai({"model": "m", "messages": [message]}).messages == [message]


def test_a_result_has_all_its_fields_in_json_and_skips_unknown_ones():
    unstored = msgspec.to_builtins(fold([Content("So far"), Cancelled()]))
    assert not {"attempts", "timings"} & set(unstored)  # Redis appends them
    result = msgspec.convert(unstored | {"later": 1}, Result)
    assert (result.status, result.content) == ("cancelled", "So far")
    assert tuple(msgspec.to_builtins(result)) == Result.__struct_fields__


def test_a_cancel_s_reason_reaches_the_result_and_is_not_stored_if_there_is_none():
    assert decode_events(b'[{"type":"cancelled","reason":"spam"}]') == [Cancelled("spam")]
    assert msgspec.to_builtins(fold([Cancelled("spam")]))["cancel_reason"] == "spam"
    assert "cancel_reason" not in msgspec.to_builtins(fold([Cancelled()]))


def test_to_dict_is_the_result_s_json():
    events = [ToolCallStart(0, "c", "f"), Failed("Late.", "timeout")]
    result = msgspec.json.decode(msgspec.json.encode(fold(events)), type=Result)
    result.timings, result.metadata = Timings(1.0, 2.5), {"ids": (1, 2)}
    plain = result.to_dict()
    assert plain == json.loads(msgspec.json.encode(result))
    assert plain["error"] == {"type": "failed", "message": "Late.", "code": "timeout"}
    assert plain["tool_calls"] == [{"id": "c", "name": "f", "arguments": "", "complete": False}]
    assert (plain["metadata"], plain["timings"]["ended_at"]) == ({"ids": [1, 2]}, 2.5)
