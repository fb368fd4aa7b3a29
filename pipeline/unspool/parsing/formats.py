"""The formats, as data: one row each. docs/formats.md says which model needs which.

A row holds a format's markers, its aliases, and the signatures by which its models are recognised.
The first row with a matching signature wins, so a row must come before any with a looser signature.
A signature that `is_weak` is tried only after all the others.
"""

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache, lru_cache
from typing import Any, TypeVar

from unspool.parsing.families.base import ToolFormat
from unspool.parsing.families.channels import Channels
from unspool.parsing.families.json_calls import JsonArray, JsonObject, JsonSequence
from unspool.parsing.families.named_calls import Gemma, Mistral, NamedJson, Pythonic
from unspool.parsing.families.tagged_calls import Tagged
from unspool.parsing.plugins import load_rows
from unspool.parsing.reasoning import ReasoningFormat, Switches
from unspool.parsing.row import FormatRow, PromptWith, Signature


def _given(switches: Switches) -> list[Any]:
    return [switches[name] for name in ("thinking", "enable_thinking") if name in switches]


def _on_unless_all_false(switches: Switches) -> bool:
    return any(_given(switches) or [True])


def _opens_reasoning(prompt_with: PromptWith) -> bool:
    return prompt_with().rstrip().endswith("<think>")


def _thinks_only_if_asked(prompt_with: PromptWith) -> bool:
    """Whether thinking is off by default, without a `</think>` in the prompt to show it.

    The `qwen3` format would take such a model's whole answer for reasoning.
    """
    unasked = prompt_with()
    if unasked.rstrip().endswith("</think>"):
        return False
    return prompt_with(enable_thinking=False) == unasked != prompt_with(enable_thinking=True)


def _in_template(pattern: str) -> tuple[Signature, ...]:
    return (Signature(template=pattern),)


# Qwen3's instruct-only models mention <think> too, but have no switch for it.
_THINKING_SWITCH = r"<think>.*enable_thinking|enable_thinking.*<think>"

# `scan_messages` parses Harmony by its message headers, and does not use this opener and closer.
# They are needed for prefills and thinking budgets.
HARMONY = ReasoningFormat(
    opener="<|channel|>analysis<|message|>",
    closer="<|end|><|start|>assistant<|channel|>final<|message|>",
    start="closed",
    has_channels=True,
    signatures=_in_template(r"<\|channel\|>"),
)

REASONING_FORMATS: dict[str, ReasoningFormat] = {
    "minimax_m2": ReasoningFormat(
        may_end_in_calls=True,
        signatures=(Signature(model="minimax.?m2"), Signature(template="<minimax:tool_call>")),
    ),
    "minimax_m2_append_think": ReasoningFormat(stays_in_content=True),
    "openai_gptoss": HARMONY,
    "gemma4": ReasoningFormat(
        opener="<|channel>thought\n",
        closer="<channel|>",
        start="closed",
        ended_by_call=True,
        signatures=_in_template(r"<\|channel>"),
    ),
    "mistral": ReasoningFormat(
        opener="[THINK]",
        closer="[/THINK]",
        start="closed",
        ended_by_call=True,
        signatures=_in_template(r"\[THINK\]"),
    ),
    "holo2": ReasoningFormat(
        is_on=lambda switches: all(_given(switches)), signatures=(Signature(model="holo2"),)
    ),
    "hunyuan_a13b": ReasoningFormat(
        start="closed",
        answer_opener="<answer>",
        answer_closer="</answer>",
        signatures=(Signature(model="hunyuan", template="<think>"),),
    ),
    "glm45": ReasoningFormat(
        is_on=_on_unless_all_false,
        ended_by_call=True,
        aliases=("glm47",),
        signatures=(Signature(model="glm", template="<think>"),),
    ),
    "kimi_k2": ReasoningFormat(
        is_on=_on_unless_all_false,
        ended_by_call=True,
        signatures=(Signature(model="kimi", template="<think>"),),
    ),
    "deepseek_r1": ReasoningFormat(
        signatures=(
            Signature(model="deepseek.?r1"),
            Signature(model="^(?!.*qwen3)", prompt=_opens_reasoning, is_weak=True),
        )
    ),
    "deepseek_v3": ReasoningFormat(
        is_on=lambda switches: any(_given(switches)),
        signatures=(
            Signature(model="deepseek", template=r"\bthinking\b"),
            Signature(template=_THINKING_SWITCH, prompt=_thinks_only_if_asked),
        ),
    ),
    "qwen3": ReasoningFormat(
        is_on=lambda switches: bool(switches.get("enable_thinking", True)),
        ended_by_call=True,
        signatures=(
            Signature(template=_THINKING_SWITCH),
            Signature(model="qwen3", prompt=_opens_reasoning, is_weak=True),
        ),
    ),
}

# Whitespace in a row is how the model lays its calls out. A grammar writes exactly that whitespace,
# and a scanner accepts any.
TOOL_FORMATS: dict[str, ToolFormat] = {
    "minimax_m2": Tagged(
        opener="<minimax:tool_call>",
        call='\n<invoke name="{name}">',
        parameter='\n<parameter name="{key}">',
        value_end="</parameter>",
        call_end="\n</invoke>",
        closer="\n</minimax:tool_call>",
        signatures=_in_template("<minimax:tool_call>"),
    ),
    "deepseek_v32": Tagged(
        opener="<｜DSML｜function_calls>",
        call='\n<｜DSML｜invoke name="{name}">',
        parameter='\n<｜DSML｜parameter name="{key}" string="{string}">',
        value_end="</｜DSML｜parameter>",
        call_end="\n</｜DSML｜invoke>",
        closer="\n</｜DSML｜function_calls>",
        signatures=_in_template("｜DSML｜.*function_calls>"),
    ),
    "deepseek_v3": NamedJson(
        opener="<｜tool▁calls▁begin｜>",
        call="<｜tool▁call▁begin｜>function<｜tool▁sep｜>{name}\n```json\n",
        call_end="\n```<｜tool▁call▁end｜>",
        closer="<｜tool▁calls▁end｜>",
        signatures=_in_template("<｜tool▁sep｜>.{0,200}```json"),
    ),
    "deepseek_v31": NamedJson(
        opener="<｜tool▁calls▁begin｜>",
        call="<｜tool▁call▁begin｜>{name}<｜tool▁sep｜>",
        call_end="<｜tool▁call▁end｜>",
        closer="<｜tool▁calls▁end｜>",
        signatures=_in_template("<｜tool▁calls▁begin｜>"),
    ),
    "kimi_k2": NamedJson(
        opener="<|tool_calls_section_begin|>",
        call="<|tool_call_begin|>{id}<|tool_call_argument_begin|>",
        call_end="<|tool_call_end|>",
        closer="<|tool_calls_section_end|>",
        signatures=_in_template(r"<\|tool_calls_section_begin\|>"),
    ),
    "openai": Channels(signatures=_in_template(r"<\|channel\|>")),
    "gemma4": Gemma(
        opener="<|tool_call>", closer="<tool_call|>", signatures=_in_template(r"<\|tool_call>")
    ),
    "mistral": Mistral(opener="[TOOL_CALLS]", signatures=_in_template(r"\[TOOL_CALLS\]")),
    "glm45": Tagged(
        opener="<tool_call>",
        call="{name}",
        parameter="\n<arg_key>{key}</arg_key>\n<arg_value>",
        value_end="</arg_value>",
        call_end="\n</tool_call>",
        signatures=_in_template(r"</arg_key>(\n|\\n)<arg_value>"),
    ),
    "glm47": Tagged(
        opener="<tool_call>",
        call="{name}",
        parameter="<arg_key>{key}</arg_key><arg_value>",
        value_end="</arg_value>",
        call_end="</tool_call>",
        signatures=_in_template("<arg_key>"),
    ),
    "qwen3_coder": Tagged(
        opener="<tool_call>",
        call="\n<function={name}>",
        parameter="\n<parameter={key}>",
        value_end="</parameter>",
        call_end="\n</function>",
        closer="\n</tool_call>",
        line_based=True,
        aliases=("qwen3_xml",),
        signatures=_in_template("<tool_call>.*<parameter="),
    ),
    "hunyuan_a13b": JsonArray(
        opener="<tool_calls>",
        closer="</tool_calls>",
        reply_prefix="助手：",
        signatures=_in_template(r"<tool_calls>\["),
    ),
    "smollm2": JsonArray(
        opener="<tool_call>", closer="</tool_call>", signatures=_in_template(r"<tool_call>\[")
    ),
    "hermes": JsonObject(
        opener="<tool_call>",
        closer="\n</tool_call>",
        aliases=("qwen3_json",),
        signatures=_in_template(r"<tool_call>.*arguments\\?[\"']: "),
    ),
    "pythonic": Pythonic(
        aliases=("llama4_pythonic",),
        signatures=(
            Signature(template=r"\[func_name1?\("),
            Signature(template=r"<\|header_start\|>", is_weak=True),
        ),
    ),
    "llama3_json": JsonSequence(
        opener="<|python_tag|>",
        aliases=("llama4_json",),
        signatures=_in_template(r"header_(id|start)\|>.*\"parameters\\?\": "),
    ),
}

_Format = TypeVar("_Format", bound=FormatRow)


class UnknownFormat(ValueError):
    """No format has this name here: a typo, or one from a newer version or a missing plugin."""


def load_plugins() -> None:
    """Load the installed formats now, and not at their first use. Raises `BadPlugin`."""
    _reasoning_plugins()
    _tool_plugins()


@cache
def find_formats(
    reasoning_parser: str | None, tool_call_parser: str | None
) -> tuple[ReasoningFormat | None, ToolFormat | None]:
    """Look up both formats. The name "none" gives None. Raise ValueError for an unknown name."""
    reasoning = _find(reasoning_parser, REASONING_FORMATS, _reasoning_plugins, "reasoning")
    calls = _find(tool_call_parser, TOOL_FORMATS, _tool_plugins, "tool")
    if reasoning is not HARMONY and not isinstance(calls, Channels):
        return reasoning, calls
    if reasoning not in (HARMONY, None) or not isinstance(calls, Channels | None):
        raise ValueError("The formats `openai_gptoss` and `openai` go only with each other.")
    return HARMONY, calls


def detect_formats(
    model: str, template: str, prompt_with: PromptWith
) -> tuple[str | None, str | None]:
    """The names of a model's reasoning and tool formats. `Signature` describes the arguments."""

    def detect(rows: Mapping[str, FormatRow]) -> str | None:
        signatures = [(each, name) for name, row in rows.items() for each in row.signatures]
        signatures.sort(key=lambda pair: pair[0].is_weak)
        found = (name for each, name in signatures if each.matches(model, template, prompt_with))
        return next(found, None)

    return (
        detect(_reasoning_plugins() | REASONING_FORMATS),
        detect(_tool_plugins() | TOOL_FORMATS),
    )


@lru_cache(256)
def markup_of(*names: str | None) -> str:
    """All markers of the named reasoning or tool formats, joined. Unknown names are skipped."""
    markers: list[str] = []
    for name in names:
        for pair in ((name, None), (None, name)):
            with suppress(ValueError):
                reasoning, calls = find_formats(*pair)
                markers += calls.markup if calls else ()
                markers += reasoning.markup if reasoning else ()
                markers += Channels().markup if reasoning is HARMONY else ()
    return " ".join(markers)


def _find(
    name: str | None,
    table: Mapping[str, _Format],
    plugins: Callable[[], Mapping[str, _Format]],
    kind: str,
) -> _Format | None:
    if name is None or name == "none":
        return None
    # A built-in name imports no plug-in, so a plug-in's own module can use one as it is imported.
    if row := _named(name, table) or _named(name, plugins()):
        return row
    known = ", ".join(sorted({*table, *plugins()}))
    raise UnknownFormat(f"Unknown {kind} format {name!r}. The known ones are: {known}, none.")


def _named(name: str, rows: Mapping[str, _Format]) -> _Format | None:
    return rows.get(name) or next((row for row in rows.values() if name in row.aliases), None)


@cache
def _reasoning_plugins() -> dict[str, ReasoningFormat]:
    return load_rows("reasoning", ReasoningFormat, REASONING_FORMATS)


@cache
def _tool_plugins() -> dict[str, ToolFormat]:
    return load_rows("tool", ToolFormat, TOOL_FORMATS)
