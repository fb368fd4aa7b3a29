"""A job is checked when it is submitted, and a refusal names the cause."""

import dataclasses
import json
import re
import uuid

import msgspec
import pytest

from tests.support.jobs import encode_job
from tests.support.servers import echo_job
from unspool import (
    InvalidJob,
    Job,
)
from unspool_schemas import limits
from unspool_schemas.errors import UnknownField
from unspool_schemas.job import decode_job
from unspool_schemas.validation import job_from_fields


def tool(name="tide", **fields):
    return {"type": "function", "function": {"name": name, **fields}}


def nested(levels):
    return {"a": nested(levels - 1)} if levels > 1 else {}


def refusal(text="Hi", **fields):
    with pytest.raises(InvalidJob) as caught:
        encode_job(echo_job(text, **fields))
    return str(caught.value)


def full_request():
    call = {"id": "c", "type": "function", "function": {"name": "tide", "arguments": "{}"}}
    return {
        "model": "echo",
        "messages": [
            {"role": "user", "name": "Ana", "content": [{"type": "text", "text": "Tide?"}]},
            {"role": "assistant", "reasoning": "Look it up.", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "c", "content": "High"},
        ],
        "tools": [tool(description="Tides", parameters={}, strict=False)],
        "tool_choice": tool(),
        "response_format": {"type": "json_schema", "json_schema": {"name": "n", "schema": {}}},
        "structured_outputs": {"regex": "a"},
        "temperature": 0.5,
    }


def keys_in(value, steps=()):
    """The steps to each object in `value`, with each of its keys."""
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            if isinstance(key, str):
                yield steps, key
            yield from keys_in(item, (*steps, key))


def reach(request, steps):
    for step in steps:
        request = request[step]
    return request


def path_of(steps):
    return "$" + "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in steps)


@pytest.mark.parametrize(("steps", "key"), list(keys_in(full_request())))
def test_a_mistyped_name_is_refused_with_its_place_and_the_right_name(steps, key):
    request = full_request()
    holder = reach(request, steps)
    holder[key + key[-1]] = holder.pop(key)
    with pytest.raises(UnknownField) as caught:
        job_from_fields(Job, request)
    assert str(caught.value) == (
        f"Unknown field `{key + key[-1]}` at `{path_of(steps)}`; did you mean `{key}`?"
    )


@pytest.mark.parametrize(("steps", "key"), list(keys_in(full_request())))
def test_a_value_of_the_wrong_type_is_named_by_its_path(steps, key):
    request = full_request()
    holder = reach(request, steps)
    holder[key] = 7 if isinstance(holder[key], bool) else True
    place = steps[:-1] if steps[-2:] == ("content", 0) and key == "type" else (*steps, key)
    with pytest.raises(InvalidJob, match=re.escape(f"`{path_of(place)}`")):
        job_from_fields(Job, request)


def test_where_no_name_is_close_the_choices_are_listed():
    assert "the fields there are `function`, `type`" in refusal(tools=[{"zzz": 1}])
    assert "`interactive`" in refusal(lane="fast")
    assert "`assistant`" in refusal(messages=[{"role": "bot", "content": "Hi"}])


def test_users_own_json_may_hold_any_key_and_keeps_its_order():
    mine = {"z": None, "index": [1, 2.5, 2**70], "a": {"é": "🌊"}}
    job = echo_job("Hi", tools=[tool(parameters={"const": mine})], metadata=mine, extra_args=mine)
    stored = decode_job(encode_job(job))
    assert stored == job
    assert list(stored.tools[0]["function"]["parameters"]["const"]) == list(mine)


@pytest.mark.parametrize(
    ("field", "limit", "of_size"),
    [
        ("id", limits.MAX_ID_LENGTH, lambda n: "a" * n),
        ("model", limits.MAX_NAME_LENGTH, lambda n: "a" * n),
        ("tools", limits.MAX_NAME_LENGTH, lambda n: [tool("a" * n)]),
        ("tools", limits.MAX_TOOLS, lambda n: [tool(f"t{i}") for i in range(n)]),
        ("stop", limits.MAX_STOP_LENGTH, lambda n: "a" * n),
        ("stop", limits.MAX_STOP_STRINGS, lambda n: ["a"] * n),
        ("metadata", limits.MAX_METADATA_BYTES, lambda n: {"a": "b" * (n - len('{"a":""}'))}),
        ("extra_args", limits.MAX_NESTING, lambda n: nested(n - 1)),  # the job is one level
        ("max_tokens", limits.MAX_TOKENS, int),
        ("timeout", limits.MAX_TIMEOUT, int),
        ("seed", 2**63 - 1, int),
        ("temperature", 100, int),
        ("top_p", 1, int),
        ("min_p", 1, int),
        ("presence_penalty", 2, int),
        ("frequency_penalty", 2, lambda n: -n),
        ("repetition_penalty", 100, int),
        ("top_k", 1, lambda n: -n),
        ("thinking_token_budget", 1, lambda n: -n),
        ("min_tokens", 0, lambda n: -n),
        ("logit_bias", 100, lambda n: {5: n}),
    ],
)
def test_each_limit_is_exact(field, limit, of_size):
    job = echo_job("Hi", **{field: of_size(limit)})
    assert decode_job(encode_job(job)) == job
    assert field in refusal(**{field: of_size(limit + 1)})


def test_the_size_of_a_job_is_that_of_its_stored_json():
    room = limits.MAX_JOB_BYTES - len(encode_job(echo_job("")))
    assert len(encode_job(echo_job("a" * room))) == limits.MAX_JOB_BYTES
    assert "16,777,217 bytes" in refusal("é" + "a" * (room - 1))


@pytest.mark.parametrize("control", "\x1b\x07\0\r\n\u202e")
def test_a_model_s_name_holds_no_control_characters(control):
    said = refusal(model=f"a{control}b")
    assert "`model` must not hold control" in said
    assert said.isprintable()


def test_a_quoted_name_cannot_forge_a_line():
    with pytest.raises(InvalidJob, match=re.escape(r"`a\n12:00:00 ERROR forged\n`")):
        job_from_fields(Job, {"a\n12:00:00 ERROR forged\n": 1})


@pytest.mark.parametrize(
    "newer",
    [
        {"lane": "overnight"},
        {"messages": [{"role": "critic", "content": "Hi"}]},
        {"messages": [{"role": "user", "content": [{"type": "input_audio", "input_audio": {}}]}]},
    ],
)
def test_a_stored_job_with_a_value_from_a_newer_version_is_left_for_one(newer):
    with pytest.raises(UnknownField):
        decode_job(json.dumps(json.loads(encode_job(echo_job("Hi"))) | newer).encode())


def test_a_stored_job_opens_though_it_would_not_be_accepted_today():
    job = echo_job("Hi", model="a\tb", tools=[tool(parameters={"port": {"type": "string"}})])
    assert decode_job(msgspec.json.encode(job)) == job


@pytest.mark.parametrize("job_id", ["", "a b", "a\n", "{a}", "a/b", "-a", "..", "é", uuid.uuid4()])
def test_ids_that_would_not_suit_a_key_or_a_url_are_refused(job_id):
    assert re.search(r"`(\$\.)?id`", refusal(id=job_id))


@dataclasses.dataclass
class Turn:
    role: str
    contnet: str


@pytest.mark.parametrize(
    ("fields", "said"),
    [
        ({"text": "half \ud83c"}, r"lone surrogate '\ud83c' - at `$.messages[0].content`"),
        ({"metadata": {"a": {"\udc00": 1}}}, r"lone surrogate '\udc00' - at `$.metadata.a`"),
        ({"stop": ["a", "\ud800"]}, "`$.stop[1]`"),
        ({"text": b"Hi"}, "`bytes`; decode them first - at `$.messages[0].content`"),
        ({"temperature": float("nan")}, "finite number, got nan - at `$.temperature`"),
        ({"metadata": {"a": {float("inf")}}}, "finite number, got inf - at `$.metadata.a[0]`"),
        ({"extra_args": {"a": object()}}, "got `object` - at `$.extra_args.a`"),
        ({"messages": [Turn("user", "Hi")]}, "did you mean `content`?"),
        ({"messages": []}, "`messages` must hold"),
        ({"messages": [{"role": "user"}]}, "Missing `content` - at `$.messages[0]`"),
        ({"lane": None}, "`$.lane`"),
        ({"max_tokens": 0}, "`max_tokens` must be at least 1"),
        ({"timeout": 0}, "`$.timeout`"),
        ({"stop": ""}, "`$.stop`"),
        ({"tools": [tool("tide\n")]}, "`$.tools[0].function.name`"),
        ({"tools": [tool(), tool()]}, "`tide` more than once"),
        ({"tool_choice": "required"}, "no `tools`"),
        ({"tools": [tool()], "tool_choice": tool("moon")}, "`moon`"),
        ({"min_tokens": 3, "max_tokens": 2}, "`min_tokens`"),
        ({"continue_final_message": True}, "assistant message at the end"),
        ({"structured_outputs": {"regex": "a", "choice": ["b"]}}, "exactly one"),
        ({"response_format": {"type": "json_schema"}}, "`json_schema`"),
        ({"response_format": {"type": "text", "json_schema": {"schema": {}}}}, "`json_schema`"),
        (
            {"response_format": {"type": "json_object"}, "structured_outputs": {"regex": "a"}},
            "not both",
        ),
        (
            {"tools": [tool()], "tool_choice": "required", "structured_outputs": {"regex": "a"}},
            "forces a call",
        ),
    ],
)
def test_a_bad_job_is_refused_with_its_cause(fields, said):
    assert said in refusal(**fields)


def test_a_value_that_holds_itself_is_refused():
    loop = {}
    loop["again"] = loop
    assert "Nested deeper" in refusal(metadata=loop)


def test_a_refusal_stays_short_whatever_it_quotes():
    long = "x" * 100_000
    for fields in (
        {"lane": long},
        {"tools": [{long: 1}]},
        {"tools": [tool()], "tool_choice": tool(long)},
        {"metadata": {long: float("nan")}},
        {"text": [{"type": long}]},
    ):
        assert len(refusal(**fields)) < 300


@pytest.mark.parametrize("data", [b"", b"[]", b'{"model": "\xff"}', b'{"a":' * 100_000], ids=len)
def test_stored_bytes_that_are_no_job_are_an_invalid_job(data):
    with pytest.raises(InvalidJob, match="not a JSON object"):
        decode_job(data)


def test_a_dict_in_place_of_a_job_points_to_from_openai():
    with pytest.raises(InvalidJob, match="from_openai"):
        encode_job(full_request())
