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
from unspool.parsing.reasoning import ReasoningFormat
from unspool.parsing.row import FormatRow

Field = Mapping[str, Any]

_FIELDS = {"reasoning": ("reasoning_content", "thinking", "reasoning"), "tool": ("tool_calls",)}
_GROUP = re.compile(r"\(\?P<(\w+)>(?:[^()\\]|\\.|\([^()]*\))*\)")
_PIECE = re.compile(rf"{_GROUP.pattern}|\(\?:.*?\)\??|\\[sn][*+?]+|\\.|.", re.DOTALL)
_PLACEHOLDERS = {"name": "{name}", "key": "{key}", "value": "{value}"}


def declaration(kind: str, template: Mapping[str, Any]) -> str | None:
    """What follows `hf:` in this kind of format's name. None if the template has no such part."""
    fields = template.get("fields", {})
    own = next((fields[name] for name in _FIELDS[kind] if name in fields), None)
    content = fields.get("content", {})
    if own is None and (kind == "tool" or not content.keys() & {"open", "open_pattern"}):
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
        opener, closer = _markers_of(own) if own else ("<think>", "</think>")
        if not (opener and closer):
            raise ValueError("its reasoning lacks an opener or a closer")
        return ReasoningFormat(opener=opener, closer=closer, start="closed", wrapper=wrapper)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise ValueError(
            f"The model's `response_template` cannot be used for its {kind} format ({error}). Name "
            "another format."
        ) from None


def _wrapper_of(content: Field) -> tuple[str, ...]:
    """Without an opener, the content's closer is the end token, which is never in the text."""
    has_opener = content.keys() & {"open", "open_pattern"}
    return tuple(filter(None, _markers_of(content))) if has_opener else ()


def _tool_row(field: Field, wrapper: tuple[str, ...]) -> ToolFormat:
    (opener, closer), body = _markers_of(field), field.get("content", "text")
    options = field.get("content_args", {})
    if not opener.partition("{name}")[0]:
        raise ValueError("its calls have no opener")
    common: dict[str, Any] = {"wrapper": wrapper}
    if "{name}" not in opener:
        common |= {"opener": opener, "closer": closer}
        if body == "python-call-list":
            return Pythonic(**common)
        if body == "json":
            family = JsonArray if field.get("transform_each") else JsonObject
            return family(keys=_keys_in(field.get("transform")), **common)
    elif body == "json" and options.get("string_delims") and opener.endswith("call:{name}"):
        quote = options["string_delims"][0][0]
        return Gemma(
            opener=opener.removesuffix("call:{name}"), closer=closer, quote=quote, **common
        )
    elif body == "json" and not opener.endswith("{name}"):
        return NamedJson(call=opener, call_end=closer, has_lone_calls=True, **common)
    elif body == "xml-inline":
        return _tagged_row(opener, closer, options["tag_pattern"], common)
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


def _keys_in(transform: Any) -> Keys:
    """A transform such as {"function": {"name": "{content.tool}", ...}} shows other keys."""
    function = transform.get("function", transform) if isinstance(transform, dict) else None
    if not isinstance(function, dict):
        return Keys()
    name, arguments = (
        function[key].strip("{}").rpartition(".")[2] for key in ("name", "arguments")
    )
    return Keys(name, (arguments,))


def _markers_of(field: Field) -> tuple[str, str]:
    def marker(key: str) -> str:
        if pattern := field.get(f"{key}_pattern"):
            return _markup_of(pattern).strip()
        given = field.get(key, "")
        return _any_of([text.strip() for text in ([given] if isinstance(given, str) else given)])

    return marker("open"), marker("close")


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
            options = re.split(r"(?<!\\)\|", text[3:].removesuffix("?")[:-1])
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
