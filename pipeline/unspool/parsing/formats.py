"""The formats, as data. docs/formats.md says which model needs which."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cache, lru_cache
from importlib.metadata import entry_points
from typing import Any, TypeVar

from unspool.parsing.families.base import ToolFormat
from unspool.parsing.families.channels import Channels
from unspool.parsing.families.json_calls import JsonArray, JsonObject, JsonSequence
from unspool.parsing.families.named_calls import Gemma, Mistral, NamedJson, Pythonic
from unspool.parsing.families.tagged_calls import Tagged
from unspool.parsing.reasoning import ReasoningFormat, Switches


def _given(switches: Switches) -> list[Any]:
    return [switches[name] for name in ("thinking", "enable_thinking") if name in switches]


_ON_UNLESS_ALL_FALSE = ReasoningFormat(
    is_on=lambda switches: any(_given(switches) or [True]), ended_by_call=True
)
# Read by `scan_messages`, not by these markers. They serve prefills and thinking budgets.
HARMONY = ReasoningFormat(
    opener="<|channel|>analysis<|message|>",
    closer="<|end|><|start|>assistant<|channel|>final<|message|>",
    start="closed",
)

REASONING_FORMATS: dict[str, ReasoningFormat] = {
    "deepseek_r1": ReasoningFormat(),
    "deepseek_v3": ReasoningFormat(is_on=lambda switches: any(_given(switches))),
    "gemma4": ReasoningFormat(
        opener="<|channel>thought\n", closer="<channel|>", start="closed", ended_by_call=True
    ),
    "glm45": _ON_UNLESS_ALL_FALSE,
    "holo2": ReasoningFormat(is_on=lambda switches: all(_given(switches))),
    "hunyuan_a13b": ReasoningFormat(
        start="closed", answer_opener="<answer>", answer_closer="</answer>"
    ),
    "kimi_k2": _ON_UNLESS_ALL_FALSE,
    "minimax_m2": ReasoningFormat(may_end_in_calls=True),
    "minimax_m2_append_think": ReasoningFormat(stays_in_content=True),
    "mistral": ReasoningFormat(
        opener="[THINK]", closer="[/THINK]", start="closed", ended_by_call=True
    ),
    "openai_gptoss": HARMONY,
    "qwen3": ReasoningFormat(
        is_on=lambda switches: bool(switches.get("enable_thinking", True)), ended_by_call=True
    ),
}

_DEEPSEEK_V31 = NamedJson(
    opener="<｜tool▁calls▁begin｜>",
    call="<｜tool▁call▁begin｜>{name}<｜tool▁sep｜>",
    call_end="<｜tool▁call▁end｜>",
    closer="<｜tool▁calls▁end｜>",
)
_GLM47 = Tagged(
    opener="<tool_call>",
    call="{name}",
    parameter="<arg_key>{key}</arg_key><arg_value>",
    value_end="</arg_value>",
    call_end="</tool_call>",
)

# Whitespace in a row is how the model lays its calls out. Grammars keep to it; scanners do not ask.
TOOL_FORMATS: dict[str, ToolFormat] = {
    "deepseek_v3": replace(
        _DEEPSEEK_V31,
        call="<｜tool▁call▁begin｜>function<｜tool▁sep｜>{name}\n```json\n",
        call_end="\n```<｜tool▁call▁end｜>",
    ),
    "deepseek_v31": _DEEPSEEK_V31,
    "deepseek_v32": Tagged(
        opener="<｜DSML｜function_calls>",
        call='\n<｜DSML｜invoke name="{name}">',
        parameter='\n<｜DSML｜parameter name="{key}" string="{string}">',
        value_end="</｜DSML｜parameter>",
        call_end="\n</｜DSML｜invoke>",
        closer="\n</｜DSML｜function_calls>",
    ),
    "gemma4": Gemma(opener="<|tool_call>", closer="<tool_call|>"),
    "glm45": replace(
        _GLM47, parameter="\n<arg_key>{key}</arg_key>\n<arg_value>", call_end="\n</tool_call>"
    ),
    "glm47": _GLM47,
    "hermes": JsonObject(opener="<tool_call>", closer="\n</tool_call>"),
    "hunyuan_a13b": JsonArray(opener="<tool_calls>", closer="</tool_calls>", reply_prefix="助手："),
    "kimi_k2": NamedJson(
        opener="<|tool_calls_section_begin|>",
        call="<|tool_call_begin|>{id}<|tool_call_argument_begin|>",
        call_end="<|tool_call_end|>",
        closer="<|tool_calls_section_end|>",
    ),
    "llama3_json": JsonSequence(opener="<|python_tag|>"),
    "minimax_m2": Tagged(
        opener="<minimax:tool_call>",
        call='\n<invoke name="{name}">',
        parameter='\n<parameter name="{key}">',
        value_end="</parameter>",
        call_end="\n</invoke>",
        closer="\n</minimax:tool_call>",
    ),
    "mistral": Mistral(opener="[TOOL_CALLS]"),
    "openai": Channels(),
    "pythonic": Pythonic(),
    "qwen3_coder": Tagged(
        opener="<tool_call>",
        call="\n<function={name}>",
        parameter="\n<parameter={key}>",
        value_end="</parameter>",
        call_end="\n</function>",
        closer="\n</tool_call>",
        line_based=True,
    ),
    "smollm2": JsonArray(opener="<tool_call>", closer="</tool_call>"),
}

# vLLM has more than one name for some formats.
_ALIASES = {
    "reasoning": {"glm47": "glm45"},
    "tool": {
        "llama4_json": "llama3_json",
        "llama4_pythonic": "pythonic",
        "qwen3_json": "hermes",
        "qwen3_xml": "qwen3_coder",
    },
}

_Format = TypeVar("_Format")


class UnknownFormat(ValueError):
    """No format has this name here: a typo, or one from a newer version or a missing plugin."""


@cache
def find_formats(
    reasoning_parser: str | None, tool_call_parser: str | None
) -> tuple[ReasoningFormat | None, ToolFormat | None]:
    """Look both names up, where "none" is None. Raise ValueError if one is unknown."""
    reasoning = _find(reasoning_parser, REASONING_FORMATS, "reasoning")
    calls = _find(tool_call_parser, TOOL_FORMATS, "tool")
    if reasoning is not HARMONY and not isinstance(calls, Channels):
        return reasoning, calls
    if reasoning not in (HARMONY, None) or not isinstance(calls, Channels | None):
        raise ValueError("The formats `openai_gptoss` and `openai` go only with each other.")
    return HARMONY, calls


@lru_cache(256)
def markup_of(*names: str | None) -> str:
    """All the markers of the formats of either kind with these names. Unknown names have none."""
    markers: list[str] = []
    for name in names:
        for pair in ((name, None), (None, name)):
            with suppress(ValueError):
                reasoning, calls = find_formats(*pair)
                markers += calls.markup if calls else ()
                markers += reasoning.markup if reasoning else ()
                markers += Channels().markup if reasoning is HARMONY else ()
    return " ".join(markers)


def _find(name: str | None, table: Mapping[str, _Format], kind: str) -> _Format | None:
    if name is None or name == "none":
        return None
    name = _ALIASES[kind].get(name, name)
    if name in table:
        return table[name]
    added = entry_points(group=f"unspool.{kind}_formats")
    if name not in added.names:
        known = ", ".join(sorted({*table, *added.names}))
        raise UnknownFormat(f"Unknown {kind} format {name!r}. The known ones are: {known}, none.")
    row: _Format = added[name].load()
    return row
