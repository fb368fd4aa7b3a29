"""Reads a chat template from a file that the user names."""

import json
import re
from pathlib import Path
from typing import Any

from unspool_workers.runtime.errors import SetupError
from unspool_workers.runtime.text_files import read_text

MAX_TEMPLATE_FILE_BYTES = 16 << 20  # a tokenizer_config.json also lists every added token

_ADVICE = "Give a Jinja file, or a JSON file that holds a `chat_template`."
_JINJA_TAG = re.compile(r"\{[{%]")
_JSON_OBJECT = re.compile(r'\s*\{\s*"')


def read_template(path: Path) -> str:
    """The Jinja text in the file, or under its `chat_template` key. Raises `SetupError`."""
    text = read_text(path, MAX_TEMPLATE_FILE_BYTES, advice=_ADVICE)
    if not text.strip():
        raise SetupError(f"{path} is empty. {_ADVICE}")
    try:
        document = json.loads(text)
    except (ValueError, RecursionError) as error:
        if path.suffix.lower() == ".json" or _JSON_OBJECT.match(text):
            raise SetupError(f"{path} is not valid JSON: {error}. {_ADVICE}") from None
    else:
        text = _template_in(document, path)
    if not _JINJA_TAG.search(text):
        raise SetupError(f"{path} holds no Jinja tag, so it cannot render messages. {_ADVICE}")
    return text.replace("\r\n", "\n")


def _template_in(document: Any, path: Path) -> str:
    match document:
        case {"chat_template": str(template)}:
            return template
        case {"chat_template": list(entries)} | list(entries):
            named = {
                str(entry.get("name")): entry.get("template")
                for entry in entries
                if isinstance(entry, dict)
            }
        case {"chat_template": dict(named)}:
            pass
        case _:
            named = {}
    templates = {name: text for name, text in named.items() if isinstance(text, str)}
    if not templates:
        raise SetupError(f"{path} is JSON, but holds no `chat_template`. {_ADVICE}")
    if "default" not in templates and len(templates) > 1:
        raise SetupError(
            f"{path} holds the templates {', '.join(sorted(templates))}, and none is named "
            "`default`. Save the one to use as a Jinja file."
        )
    return as_one_template(templates)


def as_one_template(named: dict[str, str]) -> str:
    """Combine named templates into one.

    It chooses as transformers does: `tool_use` if there are tools, and otherwise `default`.
    """
    default = named.get("default") or next(iter(named.values()))
    with_tools = named.get("tool_use", default)
    if with_tools == default:
        return default
    # Each branch must render as it would alone. Jinja drops a template's final newline, so that is
    # removed here. The `+` signs keep Jinja from trimming the whitespace beside the new tags.
    with_tools, default = with_tools.removesuffix("\n"), default.removesuffix("\n")
    return "{% if tools +%}" + with_tools + "{%+ else +%}" + default + "{%+ endif %}"
