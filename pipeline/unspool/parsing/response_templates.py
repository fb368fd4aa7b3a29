"""Rows from the `response_template` that a checkpoint declares in its tokenizer_config.json.

transformers has a reader for these templates, but it may hold text back without bound, raises on
broken output, and gives a call only at its end. So a template's markers are put into one of our own
families instead, which also gives it a grammar. A template that fits no family is refused.
"""

import json
import re
from collections.abc import Mapping
from typing import Any

from unspool.parsing.call_objects import Keys
from unspool.parsing.families.base import ToolFormat
from unspool.parsing.families.json_calls import JsonArray, JsonObject
from unspool.parsing.families.literal_calls import Gemma, Pythonic
from unspool.parsing.families.named_calls import NamedJson
from unspool.parsing.families.tagged_calls import Tagged
from unspool.parsing.reasoning import ReasoningFormat, Start
from unspool.parsing.row import FormatRow

Field = Mapping[str, Any]

_FIELDS = {"reasoning": ("reasoning_content", "thinking", "reasoning"), "tool": ("tool_calls",)}
_GROUP = re.compile(r"\(\?P<(\w+)>(?:[^()\\]|\\.|\([^()]*\))*\)")
_PIECE = re.compile(rf"{_GROUP.pattern}|\(\?:.*?\)\??|\\[sn][*+?]+|\\.|.", re.DOTALL)
_PLACEHOLDERS = {"name": "{name}", "key": "{key}", "value": "{value}"}


def declaration(kind: str, template: Mapping[str, Any]) -> str | None:
    """What follows `hf:` in this kind of format's name. None if the template has no such part."""
    fields = template.get("fields")
    if not isinstance(fields, Mapping):
        return None
    own = next((fields[name] for name in _FIELDS[kind] if name in fields), None)
    content = fields.get("content") or {}
    if own is None and (kind == "tool" or not _has_opener(content)):
        return None
    return json.dumps([own, content], separators=(",", ":"))


def declared_row(kind: str, declared: str) -> FormatRow:
    """Raises `ValueError` if there is no declaration, or it fits no family."""
    if not declared:
        raise ValueError(
            f"The {kind} format `hf` needs a model whose tokenizer_config.json has a "
            f"`response_template` with `{_FIELDS[kind][0]}`. Name another format."
        )
    try:
        own, content = json.loads(declared)
        wrapper = _wrapper_of(content)
        if kind == "tool":
            return _tool_row(own, wrapper)
        return _reasoning_row(own or {"open": "<think>", "close": "</think>"}, wrapper)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise ValueError(
            f"The model's `response_template` cannot be used for its {kind} format ({error}). Name "
            "another format."
        ) from None


def _has_opener(field: Any) -> bool:
    return isinstance(field, Mapping) and not field.keys().isdisjoint({"open", "open_pattern"})


def _reasoning_row(field: Field, wrapper: tuple[str, ...]) -> ReasoningFormat:
    """If the reasoning field has no opener, a reply begins inside the reasoning."""
    opener, closer = _markers_of(field)
    if not closer or (_has_opener(field) and not opener):
        raise ValueError("its reasoning lacks an opener or a closer")
    start: Start = "closed" if opener else "open"
    return ReasoningFormat(opener=opener or "<think>", closer=closer, start=start, wrapper=wrapper)


def _wrapper_of(content: Field) -> tuple[str, ...]:
    """Without an opener, the content's closer is the end token, which is never in the text."""
    return tuple(filter(None, _markers_of(content))) if _has_opener(content) else ()


def _tool_row(field: Field, wrapper: tuple[str, ...]) -> ToolFormat:
    name, arguments = _paths_in(field.get("transform"))
    (opener, closer), body = _markers_of(field, name_group=name), field.get("content", "text")
    if opener.endswith("{name}") and re.search(r"\)(\\n|\n)$", field["open_pattern"]):
        opener += "\n"  # this newline ends the name, so it must not be stripped
    options = field.get("content_args", {})
    if not opener.partition("{name}")[0]:
        raise ValueError("its calls have no opener")
    common: dict[str, Any] = {"wrapper": wrapper}
    is_strict_json = body == "json" and not any(
        map(options.get, ("unquoted_keys", "string_delims"))
    )
    if "{name}" not in opener:
        common |= {"opener": opener, "closer": closer}
        if body == "python-call-list":
            return Pythonic(**common)
        keys = [path.removeprefix("content.") for path in (name, arguments)]
        if is_strict_json and not any("." in key for key in keys):
            family = JsonArray if field.get("transform_each") else JsonObject
            return family(keys=Keys(keys[0], (keys[1],)), **common)
    elif body == "json" and options.get("string_delims") and opener.endswith("call:{name}"):
        quote = options["string_delims"][0][0]
        return Gemma(
            opener=opener.removesuffix("call:{name}"), closer=closer, quote=quote, **common
        )
    elif is_strict_json and not opener.endswith("{name}"):
        return NamedJson(call=opener, call_end=closer, has_lone_calls=True, **common)
    elif body == "xml-inline":
        return _tagged_row(opener.rstrip(), closer, options["tag_pattern"], common)
    raise ValueError(f"no family writes calls as its `{body}` does")


def _tagged_row(opener: str, closer: str, tag_pattern: str, common: dict[str, Any]) -> Tagged:
    parameter, value_end = _markup_of(tag_pattern).split("{value}")
    if "{key}" not in parameter or not (value_end.strip() and closer):
        raise ValueError("its arguments are not tags round a key and a value")
    common |= {"parameter": parameter.strip(), "value_end": value_end.strip()}
    # If the opener is two tags, the outer one opens a block. The closer may be only the block's.
    if block := re.match(r"(<[^<>{]*>)(\s*<(\w+).*\{name\}.*)", opener, re.DOTALL):
        *inner, outer = re.split(r"(?<=>)\s*(?=<)", closer, maxsplit=1)
        common |= {"opener": block[1], "closer": outer, "has_block_for_each_call": True}
        opener, closer = block[2], inner[0] if inner else f"</{block[3]}>"
    is_framed = re.search(r"\\[sn][*?]?\(\?P<value>", tag_pattern) is not None
    return Tagged(call=opener, call_end=closer, line_based=is_framed, has_lone_calls=True, **common)


def _paths_in(transform: Any) -> tuple[str, str]:
    """Where the name and the arguments come from: a named group, or a path like `content.tool`."""
    function = transform.get("function", transform) if isinstance(transform, dict) else None
    if not isinstance(function, dict):
        return "name", "arguments"
    return function["name"].strip("{}"), function["arguments"].strip("{}")


def _markers_of(field: Field, name_group: str = "name") -> tuple[str, str]:
    def marker(key: str) -> str:
        if pattern := field.get(f"{key}_pattern"):
            options = _options_in(pattern.replace(f"(?P<{name_group}>", "(?P<name>"))
            return _any_of([_markup_of(option).strip() for option in options])
        given = field.get(key, "")
        return _any_of([text.strip() for text in ([given] if isinstance(given, str) else given)])

    return marker("open"), marker("close")


def _options_in(pattern: str) -> list[str]:
    """Split a regular expression at each `|` that is outside its groups."""
    options = [""]
    for piece in _PIECE.finditer(pattern):
        if piece[0] == "|":
            options.append("")
        else:
            options[-1] += piece[0]
    return options


def _any_of(texts: list[str]) -> str:
    """Markup with these spellings. It must end in a character that they share."""
    if len(set(texts)) == 1:
        return texts[0]
    if len({text[-1] for text in texts}) > 1 or re.search("[{},]", "".join(texts)):
        raise ValueError(f"it has the unlike markers {texts}")
    return "{" + ",".join(text[:-1] for text in texts) + "}" + texts[0][-1]


def _markup_of(pattern: str) -> str:
    """A row's markup for a regular expression of text, whitespace and named groups."""
    markup = ""
    for piece in _PIECE.finditer(pattern):
        text = piece[0]
        if piece[1]:
            markup += _PLACEHOLDERS.get(piece[1], "{index}")
        elif text.startswith("(?:"):
            options = _options_in(text[3:].removesuffix("?")[:-1])
            spelled = [_markup_of(option) for option in options]
            markup += (
                "{" + ",".join([*spelled, ""]) + "}" if text.endswith("?") else _any_of(spelled)
            )
        elif re.fullmatch(r"\\[sn][*+?]+", text):
            markup += " " if text[1:3] == "s+" else ""
        elif text == r"\n":
            markup += "\n"
        elif re.fullmatch(r"\\\W|[^\\.^$*+?{}\[\]|()]", text):
            markup += text[-1]
        else:
            raise ValueError(f"its pattern `{pattern}` is more than text and named groups")
    return markup
