"""Constraints and processors on the real small model: through Redis, and in plain `generate`."""

import asyncio
import json
import re

import jsonschema
import pytest
import torch

from examples.no_repeats import NoRepeats
from tests.support.json_schemas import SCHEMAS, SMALL, WORD, record
from tests.support.servers import ROOT
from tests.support.small_model import (
    short_question,
    small_model,
    tokenizer_with,
    torch_pipeline,
    weights,
)
from unspool import Enforcement, Job
from unspool_workers.logits import build_prefix_allowed_tokens_fn, generate_enforced

pytestmark = pytest.mark.model

DEMO = json.loads((ROOT / "examples/demo.json").read_text()) | {"model": "small"}
COLOURS = {"choice": ["mauve", "teal"]}


async def results_of(client, *jobs):
    return await asyncio.gather(*[client.result(await client.submit(job)) for job in jobs])


def prompt_for(text):
    return small_model().render(short_question(text)).text


async def test_every_kind_of_constraint_holds_in_one_batch(server, client):
    schema = {"type": "json_schema", "json_schema": {"schema": record(name=WORD, age=SMALL)}}
    async with torch_pipeline(server.url):
        by_schema, any_object, by_regex, by_choice, short, free = await results_of(
            client,
            short_question("Describe a cat.", response_format=schema, max_tokens=40),
            short_question(
                "Say {}", response_format={"type": "json_object"}, logit_bias={109: 100}
            ),
            short_question("A postcode?", structured_outputs={"regex": r"[A-Z]\d \d[A-Z]{2}"}),
            short_question("A colour?", structured_outputs=COLOURS, temperature=1),
            short_question("A colour?", structured_outputs=COLOURS, min_tokens=10),
            short_question("Name one colour.", max_tokens=4),
        )
    assert json.loads(by_schema.content).keys() == {"name", "age"}
    assert json.loads(any_object.content) == {}
    assert re.fullmatch(r"[A-Z]\d \d[A-Z]{2}", by_regex.content)
    assert {by_choice.content, short.content} <= {"mauve", "teal"}
    assert free.status == "finished" and free.content[0].isupper()


async def test_tool_choice_holds(server, client):
    named = {"type": "function", "function": {"name": "set_timer"}}
    strict = [{**tool, "function": {**tool["function"], "strict": True}} for tool in DEMO["tools"]]
    strict[0]["function"]["parameters"] = record(town={"enum": ["Faro", "Porto"]})
    bare = {"messages": DEMO["messages"][-1:]}  # a forced call needs no examples
    changes = [
        {},
        {"tool_choice": named, "thinking_token_budget": 4, **bare},
        {"tool_choice": "auto", "tools": strict},
        {"tool_choice": "none"},
        {"parallel_tool_calls": False, "logit_bias": {28: 100}, "thinking_token_budget": 0} | bare,
    ]
    async with torch_pipeline(server.url):
        jobs = [Job.from_openai(DEMO | {"max_tokens": 70} | change) for change in changes]
        jobs[-1].tools = DEMO["tools"][1:]  # whose integer cannot be filled with commas
        required, by_name, auto, none, single = await results_of(client, *jobs)

    def calls(result):
        return [(call.name, json.loads(call.arguments)) for call in result.tool_calls]

    assert calls(required) == [("get_weather", {"city": "Lisbon"})] and required.reasoning
    assert [(name, list(arguments)) for name, arguments in calls(by_name)] == [
        ("set_timer", ["minutes"])
    ]
    assert calls(auto) in [[("get_weather", {"town": town})] for town in ("Faro", "Porto")]
    assert calls(none) == []
    assert len(calls(single)) == 1 and single.finish_reason == "tool_calls"
    assert single.reasoning == ""


async def test_explain_reports_each_override_to_its_own_job(server, client):
    asked = ["Name one colour.", "What is 2 + 2?", "Hello!"]
    async with torch_pipeline(server.url):
        jobs = [short_question(text, structured_outputs=COLOURS, explain=True) for text in asked]
        jobs.append(short_question(asked[0], structured_outputs=COLOURS))
        ids = [await client.submit(job) for job in jobs]
        events = [[e async for _, e in client.events(i) if isinstance(e, Enforcement)] for i in ids]

    tokenizer = small_model().tokenizer
    plain = generate_enforced(
        weights(), tokenizer, COLOURS, [prompt_for(t) for t in asked], max_new_tokens=8
    )
    assert events[3] == [] and set(plain.texts) <= {"mauve", "teal"}
    for text, reported, also in zip(asked, events, plain.enforcements, strict=False):
        with torch.no_grad():
            own = (
                weights()(**tokenizer(prompt_for(text), return_tensors="pt"))
                .logits[0, -1]
                .softmax(0)
            )
        first = reported[0]
        assert (first.position, first.leading.id) == (0, own.argmax())
        for choice in (first.generated, first.leading):
            assert choice.token == tokenizer.decode([choice.id])
            assert choice.probability == pytest.approx(float(own[choice.id]), rel=0.01)
        assert [(e.position, e.generated.id, e.leading.id) for e in reported] == [
            (e.position, e.generated.id, e.leading.id) for e in also
        ]


async def test_an_operators_processor_runs_and_bad_jobs_fail_alone(server, client):
    ask = "Repeat forever: ha ha ha ha ha ha"
    async with torch_pipeline(server.url, NoRepeats):
        plain, varied, bad_args, bad_schema = await results_of(
            client,
            short_question(ask, logit_bias={421: 20}, max_tokens=8),
            short_question(ask, logit_bias={421: 20}, max_tokens=8, extra_args={"no_repeat": 1}),
            short_question(ask, extra_args={"no_repeat": "os:system"}),
            short_question(
                ask, structured_outputs={"json": {"type": "array", "uniqueItems": True}}
            ),
        )
    token = small_model().tokenizer.decode([421])
    assert plain.content.count(token) == 8 and 1 <= varied.content.count(token) < 4
    assert (bad_args.error.code, bad_schema.error.code) == ("invalid_request", "invalid_request")
    assert "no_repeat" in bad_args.error.message and "uniqueItems" in bad_schema.error.message


@pytest.mark.parametrize("options", [{"do_sample": False}, {"num_beams": 2}])
def test_the_prefix_function_constrains_a_plain_generate_and_can_be_used_again(options):
    tokenizer = small_model().tokenizer
    allowed = build_prefix_allowed_tokens_fn(tokenizer, {"json": SCHEMAS[4]})
    for asked in (["A number?", "Tell me another number, please."], ["One more?"]):
        inputs = tokenizer(
            list(map(prompt_for, asked)), padding=True, padding_side="left", return_tensors="pt"
        )
        output = weights().generate(
            **inputs, prefix_allowed_tokens_fn=allowed, max_new_tokens=5, **options
        )
        for ids in output[:, inputs.input_ids.shape[1] :]:
            jsonschema.validate(
                json.loads(tokenizer.decode(ids, skip_special_tokens=True)), SCHEMAS[4]
            )


def test_the_limits_of_a_tokenizers_last_call_do_not_reach_the_grammar():
    tokenizer, answer = tokenizer_with(), "a long mauve answer"
    ids = tokenizer.encode("Say:" + answer)
    tokenizer("Hi", truncation=True, max_length=1)
    allowed = build_prefix_allowed_tokens_fn(tokenizer, {"choice": [answer]})
    for length in range(2, len(ids)):
        assert ids[length] in allowed(0, torch.tensor(ids[:length]))


def test_a_schema_passed_as_the_constraint_itself_is_an_error_that_shows_the_form():
    with pytest.raises(ValueError, match='"json": schema'):
        build_prefix_allowed_tokens_fn(small_model().tokenizer, {"type": "object"})
