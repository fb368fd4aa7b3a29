"""A request's tools. A model is shown only functions, so the other kinds become functions.

A tool in a namespace is shown as `NAMESPACE__NAME`. A custom tool, which takes raw text, is shown
with one string argument. Hosted tools such as `web_search` are left out, since Codex always offers
one and nothing here could run it.
"""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Annotated, Any

import msgspec

from unspool_schemas import InvalidJob, Job
from unspool_schemas.json_checks import shown
from unspool_schemas.limits import MAX_NAME_LENGTH

_RAW_TEXT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


class OfferedTool(msgspec.Struct):
    type: str
    # Checked here already, since a namespace's name is copied for each of its tools.
    name: Annotated[str, msgspec.Meta(max_length=MAX_NAME_LENGTH)] = ""
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    format: dict[str, Any] | None = None
    tools: list["OfferedTool"] = []


class Alias(msgspec.Struct, omit_defaults=True):
    """What a function stands for. Names hold `__` too, so they cannot be split without this."""

    name: str
    namespace: str | None = None
    custom: OfferedTool | None = None


Aliases = Mapping[str, Alias]  # by the function's name; a plain function has none


def function_name(name: str, namespace: str | None) -> str:
    return f"{namespace}__{name}" if namespace else name


def functions_of(tools: list[OfferedTool]) -> tuple[list[dict[str, Any]], dict[str, Alias]]:
    functions, aliases = [], {}
    for outer in tools:
        namespace = outer.name if outer.type == "namespace" else None
        for tool in outer.tools if namespace else [outer]:
            if tool.type not in ("function", "custom"):
                continue
            name, custom = function_name(tool.name, namespace), tool.type == "custom"
            if namespace or custom:
                aliases[name] = Alias(tool.name, namespace, tool if custom else None)
            function = {
                "name": name,
                "description": _with_grammar(tool) if custom else tool.description,
                "parameters": _RAW_TEXT if custom else tool.parameters,
                "strict": tool.strict or None,
            }
            functions.append({"type": "function", "function": function})
    return functions, aliases


def _with_grammar(tool: OfferedTool) -> str:
    form = tool.format or {}
    rule = f"`input` must follow this {form.get('syntax')} grammar:\n{form.get('definition')}"
    return "\n\n".join(filter(None, [tool.description, rule if "definition" in form else ""]))


def raw_input(arguments: str) -> str:
    """A custom call's text. If the model wrote something else, the tool gets to complain of it."""
    with suppress(ValueError, RecursionError, TypeError, LookupError):
        if isinstance(text := json.loads(arguments)["input"], str):
            return text.encode(errors="replace").decode()
    return arguments


def chat_choice(choice: str | dict[str, Any]) -> Any:
    """`tool_choice` as chat spells it."""
    if isinstance(choice, str):
        return choice
    if choice.get("type") == "allowed_tools" and isinstance(listed := choice.get("tools"), list):
        own = [t for t in listed if isinstance(t, dict) and t.get("type") in ("function", "custom")]
        allowed = {"mode": choice.get("mode"), "tools": list(map(chat_choice, own))}
        return {"type": "allowed_tools", "allowed_tools": allowed}
    if choice.get("type") not in ("function", "custom"):
        raise InvalidJob(
            f"`tool_choice` forces `{shown(choice.get('type'))}`, which unspool cannot run. Choose "
            "a function or a custom tool."
        )
    name = function_name(choice.get("name", ""), choice.get("namespace"))
    return {"type": "function", "function": {"name": name}}


def echoed_tools(job: Job, aliases: Aliases) -> list[dict[str, Any]]:
    """The job's tools as a response lists them."""
    tools: list[dict[str, Any]] = []
    namespaces: dict[str, list[dict[str, Any]]] = {}
    for function in (tool["function"] for tool in job.tools or ()):
        alias = aliases.get(function["name"]) or Alias(function["name"])
        tool: dict[str, Any] = {"type": "function", "description": None, "parameters": None}
        tool |= {"strict": False, **function, "name": alias.name}
        if custom := alias.custom:
            tool = {"type": "custom", "name": alias.name, "description": custom.description}
            tool["format"] = custom.format
        if alias.namespace and alias.namespace not in namespaces:
            namespaces[alias.namespace] = []
            outer = {"type": "namespace", "name": alias.namespace, "description": ""}
            tools.append(outer | {"tools": namespaces[alias.namespace]})
        (namespaces[alias.namespace] if alias.namespace else tools).append(tool)
    return tools


def echoed_choice(job: Job, aliases: Aliases) -> str | dict[str, str]:
    if not isinstance(job.tool_choice, dict):
        return job.tool_choice or "auto"
    name = job.tool_choice["function"]["name"]
    alias = aliases.get(name) or Alias(name)
    return {"type": "custom" if alias.custom else "function", "name": alias.name}
