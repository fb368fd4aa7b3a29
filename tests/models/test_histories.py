"""Whatever a template cannot take is reshaped, so that all of a history reaches the model."""

import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.small_model import model_with, question
from unspool_workers.models.chat_template import ChatTemplate
from unspool_workers.runtime.errors import JobFailure

pytestmark = pytest.mark.model

TOOLS = [{"type": "function", "function": {"name": "tide"}}]
CALLS = "{% for c in m.tool_calls or [] %}({{ c.function | tojson }}){% endfor %}"


def template(rule="", body="{{ m.content }}" + CALLS, tools="{{ tools | tojson }}"):
    refusal = "{% if " + rule + " %}{{ raise_exception('No.') }}{% endif %}" if rule else ""
    return tools + "{% for m in messages %}" + refusal + "[{{ m.role }}]" + body + "{% endfor %}"


PICKY = {
    "one system message": template("m.role == 'system' and not loop.first"),
    "no system message": template("m.role == 'system'"),
    "silent on late system messages": template(
        body="{{ m.content if loop.first or m.role != 'system' }}" + CALLS
    ),
    "no role twice": template("not loop.first and m.role == loop.previtem.role"),
    "user and assistant in turn": template("m.role != ['user', 'assistant'][loop.index0 % 2]"),
    "user first": template("m.role != 'system' and m.role != 'user' and loop.first"),
    "assistant never last": template("m.role == 'assistant' and loop.last"),
    "no user after a result": template(
        "m.role == 'user' and not loop.first and loop.previtem.role == 'tool'"
    ),
    "results only after calls": template(
        "m.role == 'tool' and (loop.first or not loop.previtem.tool_calls)"
    ),
    "first call only": template(
        body="{{ m.content }}{{ m.tool_calls[0].function | tojson if m.tool_calls }}"
    ),
    "calls or text": template(body="{{ m.content if not m.tool_calls }}" + CALLS),
    "calls only beside null": template(
        body="{% if m.content is none %}" + CALLS + "{% else %}{{ m.content }}{% endif %}"
    ),
    "arguments as text": template(
        body="{{ m.content }}{% for c in m.tool_calls or [] %}{{ '' + c.function.arguments }}"
        "{% endfor %}"
    ),
    "ids of nine": template(
        "m.role == 'tool' and m.tool_call_id | length != 9 or "
        "m.tool_calls and m.tool_calls[0].id | length != 9"
    ),
    "named results": template("m.role == 'tool' and not m.name"),
    "described tools": template(
        tools="{% for t in tools or [] %}{{ t.function.description + ':' }}"
        "{{ t.function.parameters.properties | tojson }}{% endfor %}"
    ),
    "nothing of calls": template(body="{{ m.content if m.role != 'tool' }}"),
}


def history(roles):
    """`roles` has a letter for each message, and a digit for a turn with that many calls."""
    names = {"s": "system", "d": "developer", "u": "user", "a": "assistant", "t": "tool"}
    messages, waiting = [], []
    for n, role in enumerate(roles):
        message = {"role": names.get(role, "assistant"), "content": f"said{n}x"}
        if role.isdigit():
            waiting = [f"call_{n}_{i}" for i in range(int(role))]
            message["tool_calls"] = [
                {"id": id_, "function": {"name": "tide", "arguments": f'{{"at": "said{id_}x"}}'}}
                for id_ in waiting
            ]
        elif role == "t":
            message["tool_call_id"] = waiting.pop() if waiting else "gone"
        messages.append(message)
    return messages


def rendered(source, messages, **fields):
    return model_with(source).render(question("", messages=messages, tools=TOOLS, **fields)).text


@pytest.mark.parametrize("name", PICKY)
@settings(derandomize=True, database=None, deadline=None, max_examples=40)
@given(
    st.lists(st.sampled_from(["s", "d", "u", "a", "t", "1t", "2tt", "1"]), min_size=1, max_size=6)
)
def test_every_text_arrives_once(name, parts):
    messages = history("".join(parts))
    said = re.findall(r"said\w+x", str(messages))
    assert sorted(re.findall(r"said\w+?x", rendered(PICKY[name], messages))) == sorted(said)


def shape(text):
    turns = text.removeprefix(json.dumps(TOOLS))
    return re.sub(r'\(?\{"name".*?"said(call\w+)x"\}\}\)?', r"<\1>", turns)


@pytest.mark.parametrize(
    ("source", "roles", "expected"),
    [
        (template(), "ssuu", "[system]said0x[system]said1x[user]said2x[user]said3x"),
        (PICKY["one system message"], "ssuu", "[system]said0x\n\nsaid1x[user]said2x[user]said3x"),
        (PICKY["no role twice"], "suu", "[system]said0x[user]said1x\n\nsaid2x"),
        (
            PICKY["first call only"],
            "u2tt",
            "[user]said0x[assistant]said1x<call_1_0>[tool]said3x[assistant]<call_1_1>[tool]said2x",
        ),
        (
            PICKY["calls or text"],
            "u1t",
            "[user]said0x[assistant]said1x[assistant]<call_1_0>[tool]said2x",
        ),
    ],
)
def test_no_more_is_changed_than_the_template_needs(source, roles, expected):
    assert shape(rendered(source, history(roles))) == expected


def test_results_keep_the_ids_of_their_own_calls():
    body = "{{ m.content }}={{ m.tool_call_id }};{% for c in m.tool_calls or [] %}"
    body += "{{ c.function.arguments.values() | first }}={{ c.id }};{% endfor %}"
    source = template("m.role == 'tool' and m.tool_call_id | length != 9", body)
    ids = dict(re.findall(r"(said\w+)=(\w+);", rendered(source, history("u2tt"))))
    assert ids["saidcall_1_0x"] == ids["said3x"] != ids["saidcall_1_1x"] == ids["said2x"]


def test_arguments_are_never_shown_as_python():
    body = "{{ m.content }}{% for c in m.tool_calls or [] %}{{ c.function.arguments }}{% endfor %}"
    assert '{"at": "saidcall_1_0x"}' in rendered(template(body=body), history("u1t"))


def test_what_no_reshaping_can_show_fails_the_job():
    with pytest.raises(JobFailure, match="drops a message from the assistant"):
        rendered(template(body="{{ m.content if m.role == 'user' }}"), history("uau"))


@pytest.mark.parametrize(
    "arguments", ['{"at": "Co\nrk"}', "{'at': 'Cork'}", '{"Cork": NaN}', '"Cork"']
)
def test_broken_arguments_reach_the_model(arguments):
    call = {"function": {"name": "tide", "arguments": arguments}}
    text = rendered(template(), [{"role": "assistant", "tool_calls": [call]}])
    assert "Cork" in text.replace("\\n", "")


@pytest.mark.parametrize(
    ("variables", "said"),
    [
        ({"verbos": True}, "never reads. Did you mean `verbose`"),
        ({"content": True}, "never reads"),  # which is only an attribute there
        ({"think": False}, "never reads"),  # which is only text there
        ({"reasoning_effort": "high"}, "this model has none"),
        ({"enable_thinking": True}, "this model has none"),
    ],
)
def test_a_variable_that_would_be_ignored_is_refused(variables, said):
    source = template() + "<think>{{ '<think>' }}{{ verbose }}"
    with pytest.raises(JobFailure, match=said):
        rendered(source, history("u"), chat_template_kwargs=variables)
    harmless = {"verbose": "yes", "enable_thinking": False, "reasoning_effort": "none"}
    assert rendered(source, history("u"), chat_template_kwargs=harmless).endswith("yes")


def test_a_thinking_switch_reaches_the_template_under_either_name():
    variables = {"enable_thinking": True, "reasoning_effort": "low"}
    text = rendered(template() + "{{ thinking }}", history("u"), chat_template_kwargs=variables)
    assert text.endswith("True")


def test_results_stand_in_the_order_of_their_calls():
    text = shape(rendered(template(), history("u2tt")))
    assert text.endswith("<call_1_0><call_1_1>[tool]said3x[tool]said2x")


@pytest.mark.parametrize(
    ("reply", "shown"),
    [
        ({"content": "Cut at </think> here."}, "Cut at </think> here."),
        ({"content": "<think>Hm.</think>Cut at </think> here."}, "Cut at </think> here."),
        ({"content": "Hm.\n</think>Noon."}, "Noon."),
        ({"content": "Use\n</think>", "reasoning": "Hm."}, "Use\n</think>"),
    ],
)
def test_a_past_reply_can_mention_the_end_of_reasoning(reply, shown):
    source = template(body="{{ m.content.split('</think>')[-1] }}")
    messages = [{"role": "assistant", **reply}, *history("u")]
    assert f"[assistant]{shown}[user]" in rendered(source, messages)


def test_a_default_that_a_template_takes_for_text_is_given_as_text():
    source = template(
        tools="{% for t in tools or [] %}"
        "{{ 'default: ' + t.function.parameters.properties.n.default }}{% endfor %}"
    )
    parameters = {"properties": {"n": {"enum": [1, 2], "default": 1}}}
    tools = [{"type": "function", "function": {"name": "tide", "parameters": parameters}}]
    assert "default: 1" in model_with(source).render(question("Hi", tools=tools)).text


@pytest.mark.parametrize("name", PICKY)
def test_a_long_history_is_rendered_whole_only_twice(name, monkeypatch):
    def counting(template, turns, *arguments, **options):
        lengths.append(len(turns))
        return apply(template, turns, *arguments, **options)

    apply, lengths = ChatTemplate._apply, []
    monkeypatch.setattr(ChatTemplate, "_apply", counting)
    messages = history("su" + "2tt1t" * 50 + "aus" + "2ttau" * 50)
    text = rendered(PICKY[name], messages)
    assert len(re.findall(r"said\w+?x", text)) == len(re.findall(r"said\w+x", str(messages)))
    assert sum(length > 100 for length in lengths) == 2
