"""The round trip through a model's own template: `unspool check`, and a generator's start."""

import json
from unittest.mock import patch

import pytest
from click.testing import CliRunner

from tests.support.small_model import question, small_model, tokenizer_with
from unspool.parsing import Parser
from unspool_workers.cli import common, main
from unspool_workers.generator.plan import make_plan
from unspool_workers.models.hf_model import HfModel
from unspool_workers.runtime.errors import JobFailure, SetupError

pytestmark = pytest.mark.model

OBJECT = '{"name": "{{ call.name }}", "arguments": {{ call.arguments | tojson }}}'
HERMES = f"<tool_call>{OBJECT}</tool_call>"
THINK = "<think>%s</think>"


def template(reasoning=THINK, call=HERMES, remark=""):
    return (
        "{# " + remark + " #}{{ tools | tojson if tools }}"
        "{% for turn in messages %}<|im_start|>{{ turn.role }}\n"
        "{% if turn.reasoning and loop.last %}" + reasoning % "{{ turn.reasoning }}" + "{% endif %}"
        "{{ turn.content }}"
        "{% for call in turn.tool_calls | default([]) | map(attribute='function') %}"
        + call
        + "{% endfor %}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )


@pytest.fixture
def folder_with(tmp_path):
    """Saves a tokenizer with this template, and with no weights and no config."""

    def save(chat_template, *tokens, **settings):
        tokenizer = tokenizer_with(*tokens)
        tokenizer.chat_template = chat_template
        tokenizer.save_pretrained(tmp_path)
        path = tmp_path / "tokenizer_config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | settings))
        return str(tmp_path)

    return save


def check(*arguments):
    with patch.object(common, "set_up_logging"), patch.object(common.sys, "setswitchinterval"):
        result = CliRunner().invoke(main, ["check", *arguments])
    return result.exit_code, " ".join(result.output.split())


def test_check_says_what_survives_and_what_a_history_loses(folder_with):
    status, output = check(folder_with(template()))
    assert status == 0
    assert "Reasoning format: ripple (detected) Tool format: hermes (detected)" in output
    assert output.count("survives") == 12
    assert "The reasoning before a call is dropped at once." in output


def test_check_shows_a_value_that_the_template_changes(folder_with):
    pairs = "{% for k, v in call.arguments.items() %}<arg_key>{{ k }}</arg_key><arg_value>{{ v }}"
    call = "<tool_call>{{ call.name }}" + pairs + "</arg_value>{% endfor %}</tool_call>"
    status, output = check(folder_with(template(call=call)))
    assert (status, output.count("CHANGED")) == (0, 1)
    assert "null survives nested values CHANGED" in output


def test_the_round_trip_chooses_among_formats_that_look_alike(folder_with):
    misleading = "<tool_call>[ is what an older version wrote"
    assert HfModel(folder_with(template(remark=misleading))).formats() == ("ripple", "hermes")


@pytest.mark.parametrize(
    ("unreadable", "flag", "formats"),
    [
        (template(reasoning="<muse>%s</muse>"), "--reasoning-parser", ("none", None)),
        (template(call="[TOOL_CALLS]({{ call | tojson }})"), "--tool-call-parser", (None, "none")),
    ],
)
def test_a_model_that_would_be_misread_needs_a_named_format(folder_with, unreadable, flag, formats):
    path = folder_with(unreadable)
    with pytest.raises(SetupError, match=f"go out as content. Name a format with {flag}"):
        HfModel(path)
    status, output = check(path)
    assert (status, flag in output) == (1, True)
    assert "none" in HfModel(path, formats=formats).formats()


def test_a_declared_format_reaches_the_parser_through_the_plan(folder_with):
    fields = {
        "thinking": {"open": "<muse>", "close": "</muse>", "content": "text"},
        "tool_calls": {"open": "<act>", "close": "</act>", "content": "json", "repeats": True},
        "content": {"content": "text"},
    }
    own = template("<muse>%s</muse>", f"<act>{OBJECT}</act>")
    model = HfModel(folder_with(own, "<act>", response_template={"fields": fields}))
    assert (model.reasoning_parser, model.tool_call_parser) == ("hf", "hf")

    tools = [{"type": "function", "function": {"name": "f"}}]
    plan = make_plan(question("Go.", tools=tools, tool_choice="required"), model)
    reply = plan.params.reply_format
    parser = Parser(reply.reasoning_parser, reply.tool_call_parser, tools)
    events = parser.feed('<muse>Hm.</muse><act>{"name": "f"}</act>')
    assert (events[0].text, events[-1].name) == ("Hm.", "f")
    assert model.tokenizer.convert_tokens_to_ids("<act>") in plan.shown_control_ids


def test_hf_is_refused_for_a_model_that_declares_nothing(folder_with):
    with pytest.raises(SetupError, match="needs a model whose tokenizer_config"):
        HfModel(folder_with(template()), formats=("hf", None))


def test_a_checkpoints_suffix_becomes_part_of_its_formats(folder_with):
    path = folder_with(template("<think:open>%s</think:open>"), "</think:open>")
    assert HfModel(path, formats=("hy_v4", None)).formats()[0] == "hy_v4:open"


def test_a_job_cannot_declare_a_format_of_its_own():
    with pytest.raises(JobFailure, match="no colon"):
        make_plan(question("Go.", reasoning_parser="hy_v4:open"), small_model())


def test_smollm3s_template_is_not_swapped_for_smollm2s(folder_with):
    own = template(remark="named SmolLM").replace("{{ tools | tojson if tools }}", "")
    assert HfModel(folder_with(own)).template.source == own


@pytest.mark.parametrize(
    "demand",
    [
        "{% for tool in tools %}{% endfor %}",
        "{{ messages[1].reasoning_content + '' if messages[1] }}",
    ],
)
def test_a_template_that_needs_an_empty_field_gets_it(folder_with, demand):
    turns = [{"role": role, "content": "Hi."} for role in ("user", "assistant", "user")]
    prompt = HfModel(folder_with(demand + template())).render(question("", messages=turns))
    assert prompt.text.count("Hi.") == 3
