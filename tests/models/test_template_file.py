"""What `--chat-template` makes of a file."""

import json

import pytest

from unspool_workers.models.template_file import MAX_TEMPLATE_FILE_BYTES, read_template
from unspool_workers.runtime.errors import SetupError

TEMPLATE = "{% for m in messages %}\n{{ m.content + '\n' }}\n{% endfor %}\n"


def read(tmp_path, data, name="template"):
    (tmp_path / name).write_bytes(data if isinstance(data, bytes) else data.encode())
    return read_template(tmp_path / name)


@pytest.mark.parametrize(
    "data",
    [
        TEMPLATE,
        TEMPLATE.replace("\n", "\r\n").encode("utf-8-sig"),
        json.dumps({"chat_template": TEMPLATE, "model_max_length": float("inf")}),
        json.dumps({"chat_template": TEMPLATE}).encode("utf-8-sig"),
        json.dumps({"chat_template": [{"name": "mine", "template": TEMPLATE}]}),
        json.dumps({"chat_template": {"rag": "{{ documents }}", "default": TEMPLATE}}),
        json.dumps([{"name": "default", "template": TEMPLATE}]),
    ],
)
def test_every_form_of_the_file_gives_the_same_template(tmp_path, data):
    assert read(tmp_path, data) == TEMPLATE


@pytest.mark.parametrize(("tools", "expected"), [(None, "\nplain Hi\n "), ([{}], " tools Hi")])
@pytest.mark.model
def test_of_named_templates_the_one_for_tools_serves_jobs_with_tools(tmp_path, tools, expected):
    from transformers.utils.chat_template_utils import render_jinja_template

    named = [
        {"name": "default", "template": "\nplain {{ messages[0].content }}\n "},
        {"name": "tool_use", "template": " tools {{ messages[0].content }}\n"},
    ]
    template = read(tmp_path, json.dumps({"chat_template": named}))
    history = [{"role": "user", "content": "Hi"}]
    assert render_jinja_template([history], tools, chat_template=template)[0] == [expected]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ("", "is empty"),
        ("\ufeff \r\n", "is empty"),
        ('{"model_type": "llama"}', "holds no `chat_template`"),
        ('{"chat_template": null}', "holds no `chat_template`"),
        ("[1, 2]", "holds no `chat_template`"),
        ('{"chat_template": " "}', "no Jinja tag"),
        ('{"chat_template": "{{ messages }}",}', "not valid JSON"),
        ('{"chat_template": {"a": "{{ a }}", "b": "{{ b }}"}}', "a, b, and none is named"),
        ("version 1\noid sha256:00\n", "no Jinja tag"),
        (b"{{ '\xe9' }}", "not UTF-8"),
        (TEMPLATE.encode("utf-16"), "not UTF-8"),
        (TEMPLATE.encode("utf-16-le"), "not UTF-8"),
        pytest.param(b" " * (MAX_TEMPLATE_FILE_BYTES + 1), "16,777,216 bytes", id="large"),
    ],
)
def test_a_file_that_is_no_template_is_refused_with_the_cause(tmp_path, data, cause):
    with pytest.raises(SetupError, match=cause):
        read(tmp_path, data)


def test_a_folder_is_refused(tmp_path):
    with pytest.raises(SetupError, match="Cannot read"):
        read_template(tmp_path)
