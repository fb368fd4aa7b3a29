"""From a job to its prompt, its formats and its settings."""

import copy
import json

import pytest
from transformers import AutoTokenizer

from tests.support.servers import SMALL_MODEL
from tests.support.small_model import (
    model_with,
    question,
    short_question,
    small_model,
    torch_pipeline,
)
from unspool import Job
from unspool_workers.generator.plan import make_plan
from unspool_workers.models.hf_model import HfModel
from unspool_workers.runtime.errors import JobFailure

pytestmark = pytest.mark.model

TOOLS = [{"type": "function", "function": {"name": "tide_table"}}]
PREFILLED = {"messages": [{"role": "assistant", "content": "{"}], "continue_final_message": True}
TURNS = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}"


@pytest.mark.parametrize("system", [[], [{"role": "system", "content": "Be brief."}]])
def test_without_tools_the_shipped_template_renders_as_the_models_own(system):
    turns = [{"role": role, "content": " a\n"} for role in ("user", "assistant", "user")]
    own = AutoTokenizer.from_pretrained(SMALL_MODEL).apply_chat_template(
        system + turns, add_generation_prompt=True
    )
    assert small_model().render(question("", messages=system + turns)).ids == own["input_ids"]


def test_tools_calls_results_and_reasoning_all_reach_the_prompt():
    calls = [
        {"function": {"name": "tide_table", "arguments": arguments}}
        for arguments in ('{"at": "青石"}', "{broken")
    ]
    history = [
        {"role": "user", "content": [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]},
        {"role": "assistant", "content": None, "reasoning": "Look.", "tool_calls": calls},
        {"role": "tool", "content": "noon", "tool_call_id": "1"},
        {"role": "developer", "content": "Be brief."},
    ]
    text = small_model().render(question("", messages=history, tools=TOOLS)).text
    assert text.endswith("<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>assistant\n")
    for part in (
        '{"name": "tide_table"}',
        "a\nb",
        "Look.",
        '{"at": "青石"}',
        '"{broken"}}]',
        "noon",
    ):
        assert part in text


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("{# 'developer' #}" + TURNS, "[system]a[developer]b[user]c"),
        ("{# <|developer_start|> #}" + TURNS, "[system]a\n\nb[user]c"),
        (TURNS.replace("messages", "messages if m.role != 'developer'"), "[system]a\n\nb[user]c"),
    ],
)
def test_a_developer_message_joins_the_system_one_unless_the_template_keeps_it(template, expected):
    roles = {"system": "a", "developer": "b", "user": "c"}
    history = [{"role": role, "content": text} for role, text in roles.items()]
    assert model_with(template).render(question("", messages=history)).text == expected


@pytest.mark.parametrize(("content", "expected"), [(None, "<Look.>"), ("One moment.", "<>")])
def test_reasoning_before_a_call_is_also_thinking_unless_there_is_content(content, expected):
    call = {"function": {"name": "tide_table", "arguments": "{}"}}
    turn = {"role": "assistant", "content": content, "reasoning": "Look.", "tool_calls": [call]}
    model = model_with("<{{ messages[0].thinking }}>{{ messages | tojson }}")
    assert model.render(question("", messages=[turn])).text.startswith(expected)


@pytest.mark.parametrize(
    ("template", "fields", "cause"),
    [
        (TURNS, {"tools": TOOLS}, "drops `tools`"),
        ("{{ raise_exception('Roles must alternate') }}", {}, "Roles must alternate"),
        ("{{ '' }}", {}, "drops a message from the user"),
        (TURNS, {"chat_template_kwargs": {"chat_template": "x"}}, "cannot set `chat_template`"),
        (TURNS, {"reasoning_parser": "qwen4"}, "deepseek_r1"),
        (TURNS, {"thinking_token_budget": 5}, "reasoning format"),
        (TURNS, {"logit_bias": {10**6: 1}}, "logit_bias"),
        (
            TURNS + "{{ tools }}",
            {"tools": TOOLS, "tool_choice": "required", "tool_call_parser": "none"},
            "no tool format",
        ),
        (TURNS, {**PREFILLED, "response_format": {"type": "json_object"}}, "Prefill only"),
    ],
)
def test_a_job_that_cannot_be_planned_says_why(template, fields, cause):
    with pytest.raises(JobFailure, match=cause) as failure:
        make_plan(question("Hi", **fields), model_with(template))
    assert failure.value.code == "invalid_request"


def test_a_thinking_budget_of_0_suits_a_model_without_reasoning():
    plan = make_plan(question("Hi", thinking_token_budget=0), model_with(TURNS))
    assert plan.params.thinking_token_budget is None


def test_a_token_that_the_model_cannot_embed_never_reaches_the_engine():
    model = copy.copy(small_model())
    model.vocab_size = max(model.render(question("Hi")).ids)
    with pytest.raises(JobFailure, match="no embedding"):
        make_plan(question("Hi"), model)


def test_tools_on_a_model_with_no_known_tool_format_fail_clearly():
    model = copy.copy(small_model())
    model.tool_call_parser = None
    with pytest.raises(JobFailure, match="--tool-call-parser"):
        make_plan(question("Hi", tools=TOOLS), model)


@pytest.mark.parametrize(
    ("generation_prompt", "prefill", "expected"),
    [
        ("", None, None),
        ("<think>\n", None, True),
        ("<think>\n\n</think>\n\n", None, False),
        ("", "The answer is ", False),
        ("", "<think>So far", True),
        ("", "<think>Done.</think>It is", False),
        ("<think>\n", "So far", True),
    ],
)
def test_the_prompts_end_decides_the_start_state(generation_prompt, prefill, expected):
    template = "{{ messages[0].content }}[assistant]{{ opening }}{{ messages[1:] | map(attribute='content') | join }}"  # noqa: E501
    job = question(
        "What does <think> mean? <think>",
        reasoning_parser="qwen3",
        chat_template_kwargs={"opening": generation_prompt},
        continue_final_message=prefill is not None,
    )
    job.messages += [{"role": "assistant", "content": prefill}] if prefill else []
    assert make_plan(job, model_with(template)).params.reply_format.in_reasoning is expected


def test_unset_fields_come_from_the_models_own_settings(folder):
    own = {"do_sample": True, "temperature": 0.6, "top_k": 20, "eos_token_id": [0, 2]}
    own["presence_penalty"] = 1.5  # which is vLLM's, and unknown to transformers
    (folder / "generation_config.json").write_text(json.dumps(own))
    model = HfModel(str(folder), max_model_len=100)
    plan = make_plan(Job(model="m", messages=[{"role": "user", "content": "Hi"}], top_k=-1), model)
    params = plan.params
    assert (params.temperature, params.top_k, params.top_p) == (0.6, 0, 1)
    assert (params.stop_token_ids, params.max_tokens) == ([0, 2], 100 - len(plan.prompt.ids))
    assert params.presence_penalty == 1.5
    assert model.fingerprint == small_model().fingerprint


async def test_a_prompt_that_is_too_long_fails_alone_and_stop_strings_span_tokens(server, client):
    count = "Count on: 1, 2, 3, 4,"
    async with torch_pipeline(server.url):
        ids = [await client.submit(short_question(text)) for text in ("word " * 9000, count)]
        too_long, whole = [await client.result(job_id) for job_id in ids]
        stop = whole.content[9:15]
        stopped = await client.result(await client.submit(short_question(count, stop=stop)))
    assert too_long.error.code == "prompt_too_long" and "8,192" in too_long.error.message
    assert (stopped.content, stopped.finish_reason) == (whole.content.split(stop)[0], "stop")
