"""Other servers' and clients' spellings are translated, where they have one clear meaning."""

import copy
import re

import pytest

from unspool import InvalidJob, Job
from unspool_schemas.chat import text_of

QUESTION = {"role": "user", "content": "High tide?"}
BASE = {"model": "m", "messages": [QUESTION]}
SCHEMA = {"type": "object", "properties": {"port": {"type": "string", "default": None}}}
TIDE = {"type": "function", "function": {"name": "tide", "parameters": SCHEMA}}
SHAPED = {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}}
THOUGHT = {"role": "assistant", "content": "Noon.", "reasoning": "Look."}
LOW_EFFORT = {"chat_template_kwargs": {"reasoning_effort": "low", "enable_thinking": True}}


def thinking(is_on, **more):
    return {"chat_template_kwargs": {"enable_thinking": is_on}} | more


@pytest.mark.parametrize(
    ("sent", "meant"),
    [
        ({"seed": -1}, {}),
        ({"seed": -1.0, "max_tokens": -1}, {}),
        ({"n_predict": -1}, {}),
        ({"max_new_tokens": 5, "random_seed": 3}, {"max_tokens": 5, "seed": 3}),
        ({"max_output_tokens": 5, "max_tokens": 5}, {"max_tokens": 5}),
        ({"repeat_penalty": 1.1}, {"repetition_penalty": 1.1}),
        ({"stop_sequences": ["a"]}, {"stop": ["a"]}),
        ({"skip_special_tokens": True, "return_token_ids": False, "length_penalty": 1}, {}),
        ({"include_reasoning": True, "truncate_prompt_tokens": None}, {}),
        ({"cache_salt": "tenant"}, {"cache_salt": "tenant"}),
        ({"enable_thinking": False}, thinking(False)),
        ({"enable_thinking": False} | thinking(True), thinking(True)),
        ({"enable_thinking": True, "thinking_budget": 9}, thinking(True, thinking_token_budget=9)),
        ({"think": False}, thinking(False)),
        ({"think": "low"}, LOW_EFFORT),
        ({"reasoning": {"effort": "low", "exclude": False, "summary": "auto"}}, LOW_EFFORT),
        (
            {"enable_thinking": True, "chat_template_kwargs": {"thinking": False}},
            {"chat_template_kwargs": {"thinking": False}},
        ),
        ({"structured_outputs": {"disable_any_whitespace": False}}, {}),
        ({"thinking": {"type": "disabled"}}, thinking(False)),
        (
            {"thinking": {"type": "enabled", "budget_tokens": 9}},
            thinking(True, thinking_token_budget=9),
        ),
        ({"reasoning": {"enabled": False}}, thinking(False)),
        ({"response_format": {"type": "json_object", "schema": SCHEMA}}, SHAPED),
        ({"response_format": {"type": "json_schema", "schema": SCHEMA}}, SHAPED),
        ({"response_format": {"type": "json_schema", "json_schema": SCHEMA}}, SHAPED),
        ({"json_schema": SCHEMA}, {"structured_outputs": {"json": SCHEMA}}),
        ({"regex": "a+"}, {"structured_outputs": {"regex": "a+"}}),
        ({"tools": [TIDE["function"]]}, {"tools": [TIDE]}),
        ({"tools": [{"type": "function"} | TIDE["function"]]}, {"tools": [TIDE]}),
        ({"tools": [{"name": "tide", "input_schema": SCHEMA}]}, {"tools": [TIDE]}),
        (
            {"tools": [{"name": "tide", "title": "T", "inputSchema": SCHEMA, "outputSchema": {}}]},
            {"tools": [TIDE]},
        ),
        ({"tools": [TIDE], "tool_choice": "any"}, {"tools": [TIDE], "tool_choice": "required"}),
        (
            {"tools": [TIDE], "tool_choice": {"type": "tool", "name": "tide"}},
            {"tools": [TIDE], "tool_choice": {"type": "function", "function": {"name": "tide"}}},
        ),
    ],
)
def test_a_spelling_is_translated(sent, meant):
    request = copy.deepcopy(BASE | sent)
    assert Job.from_openai(request) == Job(**BASE | meant)
    assert request == BASE | sent


@pytest.mark.parametrize(
    "copies",
    [
        {"thinking_blocks": [{"type": "thinking", "thinking": "Look.", "signature": "x"}]},
        {"reasoning_content": "Look.", "thinking_blocks": [{"type": "redacted_thinking"}]},
        {"reasoning_details": [{"type": "reasoning.text", "text": "Look.", "index": 0}]},
        {"reasoning": "Look.", "reasoning_details": [{"type": "reasoning.encrypted", "data": "x"}]},
        {"reasoning": "", "reasoning_content": "Look."},
        {"reasoning_items": [{"summary": [{"type": "summary_text", "text": "Look."}]}]},
        {"thinking": "Look.", "images": [], "extra_content": {"google": {}}},
    ],
)
def test_copies_of_a_past_reply_s_reasoning_become_one(copies):
    sent = {"role": "assistant", "content": "Noon."} | copies
    assert Job.from_openai(BASE | {"messages": [sent, QUESTION]}).messages[0] == THOUGHT


def test_reasoning_among_the_parts_of_a_past_reply_is_taken_out():
    parts = [{"type": "thinking", "thinking": "Look."}, {"type": "output_text", "text": "Noon."}]
    job = Job.from_openai(BASE | {"messages": [{"role": "assistant", "content": parts}]})
    assert job.messages == [THOUGHT | {"content": [{"type": "text", "text": "Noon."}]}]


@pytest.mark.parametrize(
    ("sent", "said"),
    [
        ({"max_tokens": 5, "n_predict": 6}, "`n_predict` is another name for `max_tokens`"),
        ({"skip_special_tokens": False}, "set it to true"),
        ({"truncate_prompt_tokens": 9}, "`truncate_prompt_tokens` is not supported"),
        ({"enable_thinking": "no"}, "$.enable_thinking"),
        ({"reasoning": {"exclude": True}}, "exclude"),
        (
            {"messages": [{"role": "assistant", "content": [{"type": "thinking"}, "Noon."]}]},
            "$.messages[0].content[0]",
        ),
        ({"n": 4}, "Submit a job for each choice"),
        ({"tools": [{"name": "tide", "paramters": {}}]}, "did you mean `parameters`"),
    ],
)
def test_what_has_no_clear_meaning_is_still_refused(sent, said):
    with pytest.raises(InvalidJob, match=re.escape(said)):
        Job.from_openai(BASE | sent)


@pytest.mark.parametrize(
    "other",
    [
        {"name": "tide", "description": "High tide.", "parameters": SCHEMA},
        {"name": "tide", "inputSchema": SCHEMA},
        {"port": "Cork", "format": "short"},
        {"port": {"type": "string"}},
        {"port": {"type": "string"}, "items": {"type": "array"}},
        {"port": {"type": "string"}, "required": ["port"]},
        {"type": "object", "port": {"type": "string"}},
        {"name": "shirt", "pattern": "striped"},
        {"title": {"type": "string"}, "description": {"type": "string"}},
        {"type": {"type": "string"}, "required": {"type": "boolean"}},
    ],
)
@pytest.mark.parametrize(
    ("place", "request_with"),
    [
        ("structured_outputs.json", lambda schema: {"guided_json": schema}),
        (
            "response_format.json_schema.schema",
            lambda schema: {"response_format": {"type": "json_object", "schema": schema}},
        ),
        (
            "tools[0].function.parameters",
            lambda schema: {"tools": [{"name": "tide", "parameters": schema}]},
        ),
    ],
)
def test_other_json_does_not_pass_for_a_schema(other, place, request_with):
    with pytest.raises(InvalidJob, match=rf"not a JSON Schema.*{re.escape(place)}"):
        Job.from_openai(BASE | request_with(other))


@pytest.mark.parametrize(
    "schema", [{}, {"description": "Anything.", "x-note": 1}, {"enum": [1], "note": "mine"}]
)
def test_a_loose_schema_is_still_a_schema(schema):
    assert Job.from_openai(BASE | {"guided_json": schema}).answer_form == {"json": schema}


@pytest.mark.parametrize(("content", "text"), [(None, "No."), ("", "No."), ("Hm.", "Hm.\nNo.")])
def test_a_past_refusal_is_kept(content, text):
    sent = {"role": "assistant", "content": content, "refusal": "No."}
    assert text_of(Job.from_openai(BASE | {"messages": [sent]}).messages[0]) == text
