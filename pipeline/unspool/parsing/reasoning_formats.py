"""The reasoning formats, one row each. formats.py says how a row is found."""

from collections.abc import Callable
from typing import Any

from unspool.parsing.families.messages import Messages
from unspool.parsing.reasoning import ReasoningFormat, Switches
from unspool.parsing.row import PromptWith, Signature, in_template
from unspool.parsing.tool_formats import (
    COHERE_WRAPPER,
    HARMONY,
    INKLING,
    KIMI_K3_WRAPPER,
    MUSE,
    MUSE_GLIMMER,
    kimi_k3_tag,
)


def _given(switches: Switches) -> list[Any]:
    return [switches[name] for name in ("thinking", "enable_thinking") if name in switches]


def _on_unless_all_false(switches: Switches) -> bool:
    return any(_given(switches) or [True])


def _on_unless_any_false(switches: Switches) -> bool:
    return all(_given(switches))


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


def _has_effort(default: str, off: str) -> Callable[[Switches], bool]:
    return lambda switches: switches.get("reasoning_effort", default) != off


def _in_messages(row: Messages) -> ReasoningFormat:
    """`row` reads the reply by its headers. The markers are for prefills and thinking budgets."""
    return ReasoningFormat(
        opener=row.reasoning_header,
        closer=row.between_messages + row.answer_header,
        start="closed",
        messages=row,
        marks_turns=True,
        aliases=row.aliases,
        signatures=row.signatures,
    )


def _unless_switched_off(switches: Switches) -> bool:
    return bool(switches.get("enable_thinking", True))


# Qwen3's instruct-only models mention <think> too, but have no switch for it.
_THINKING_SWITCH = r"<think>.*enable_thinking|enable_thinking.*<think>"

REASONING_FORMATS: dict[str, ReasoningFormat] = {
    "minimax_m2": ReasoningFormat(
        may_end_in_calls=True,
        signatures=(Signature(model="minimax.?m2"), Signature(template="<minimax:tool_call>")),
    ),
    "minimax_m2_append_think": ReasoningFormat(stays_in_content=True),
    "minimax_m3": ReasoningFormat(
        opener="<mm:think>",
        closer="</mm:think>",
        start="closed",
        is_opened=lambda switches: switches.get("thinking_mode") == "enabled",
        may_be_only_closed=True,
        signatures=in_template("<mm:think>"),
    ),
    "openai_gptoss": _in_messages(HARMONY),
    "muse_glimmer": _in_messages(MUSE_GLIMMER),
    "muse": _in_messages(MUSE),
    "inkling": _in_messages(INKLING),
    "kimi_k3": ReasoningFormat(
        opener=kimi_k3_tag("open", "think"),
        closer=kimi_k3_tag("close", "think"),
        is_on=_on_unless_any_false,
        skipped_by=kimi_k3_tag("open", "response"),
        wrapper=KIMI_K3_WRAPPER,
        marks_turns=True,
        signatures=in_template(r"<\|open\|>.*<\|sep\|>"),
    ),
    "hy_v3": ReasoningFormat(
        opener="<think{suffix}>",
        closer="</think{suffix}>",
        is_on=_has_effort("no_think", off="no_think"),
        signatures=in_template("<tool_sep.*no_think|no_think.*<tool_sep"),
    ),
    "hy_v4": ReasoningFormat(
        opener="<think{suffix}>",
        closer="</think{suffix}>",
        is_on=_has_effort("high", off="no_think"),
        signatures=in_template("｜hy_.*no_think"),
    ),
    "k2_horizon": ReasoningFormat(
        opener="<ifm|think{,_fast,_faster}>",
        closer="</ifm|think{,_fast,_faster}>",
        ended_by_call=True,
        signatures=in_template(r"<ifm\|think"),
    ),
    "seed_oss": ReasoningFormat(
        opener="<seed:think>",
        closer="</seed:think>",
        is_on=_unless_switched_off,
        ended_by_call=True,
        signatures=in_template("<seed:think>"),
    ),
    "plamo3": ReasoningFormat(
        opener="<|plamo:begin_think:plamo|>",
        closer="<|plamo:end_think:plamo|>",
        is_on=_unless_switched_off,
        ended_by_call=True,
        signatures=in_template(r"<\|plamo:.*begin_think"),
    ),
    "cohere_command4": ReasoningFormat(
        opener="<|START_THINKING|>",
        closer="<|END_THINKING|>",
        wrapper=COHERE_WRAPPER,
        signatures=(Signature(prompt=lambda prompt: prompt().endswith("<|START_THINKING|>")),),
    ),
    "cohere_command3": ReasoningFormat(
        opener="<|START_THINKING|>",
        closer="<|END_THINKING|>",
        start="closed",
        wrapper=COHERE_WRAPPER,
        signatures=in_template(r"<\|START_(THINKING|RESPONSE)\|>"),
    ),
    "solar_open": ReasoningFormat(
        opener="<|think|>",
        closer="<|end|>",
        start="closed",
        wrapper=("<|content|>", "<|begin|>assistant"),
        marks_turns=True,
        signatures=in_template(r"<\|begin\|>assistant.*<\|think\|>"),
    ),
    "apriel": ReasoningFormat(
        opener="Here are my reasoning steps:",
        closer="[BEGIN FINAL RESPONSE]",
        answer_closer="[END FINAL RESPONSE]",
        signatures=in_template(r"\[BEGIN FINAL RESPONSE\]"),
    ),
    "granite": ReasoningFormat(
        opener="Here{ is,'s} my thought process:",
        closer="Here{ is,'s} my response:",
        start="closed",
        signatures=in_template("Here is my thought process"),
    ),
    "ernie45": ReasoningFormat(
        answer_opener="<response>",
        answer_closer="</response>",
        signatures=(Signature(model="ernie", template="<think>"),),
    ),
    "step3p5": ReasoningFormat(
        ended_by_call=True,
        signatures=(Signature(model=r"step.?3[.p_]?[57]", template="<think>"),),
    ),
    "deepseek_v4": ReasoningFormat(
        is_on=lambda s: _on_unless_all_false(s) and s.get("reasoning_effort") != "none",
        ended_by_call=True,
        aliases=("deepseek_v41",),
        signatures=in_template("^(?!.*function_calls>).*｜DSML｜"),
    ),
    "gemma4": ReasoningFormat(
        opener="<|channel>thought",
        closer="<channel|>",
        start="closed",
        ended_by_call=True,
        signatures=in_template(r"<\|channel>"),
    ),
    "mistral": ReasoningFormat(
        opener="[THINK]",
        closer="[/THINK]",
        start="closed",
        ended_by_call=True,
        signatures=in_template(r"\[THINK\]"),
    ),
    "holo2": ReasoningFormat(is_on=_on_unless_any_false, signatures=(Signature(model="holo2"),)),
    "hunyuan_a13b": ReasoningFormat(
        start="closed",
        answer_opener="<answer>",
        answer_closer="</answer>",
        signatures=(Signature(model="hunyuan", template="<think>"),),
    ),
    "glm45": ReasoningFormat(
        is_on=_on_unless_all_false,
        ended_by_call=True,
        aliases=("glm47", "ling3"),
        signatures=(Signature(model="glm", template="<think>"),),
    ),
    "kimi_k2": ReasoningFormat(
        is_on=_on_unless_all_false,
        ended_by_call=True,
        signatures=(Signature(model="kimi", template="<think>"),),
    ),
    "deepseek_r1": ReasoningFormat(
        aliases=("step3", "step5", "olmo3"),
        signatures=(
            Signature(model="deepseek.?r1"),
            Signature(model="^(?!.*qwen3)", prompt=_opens_reasoning, is_weak=True),
        ),
    ),
    "deepseek_v3": ReasoningFormat(
        is_on=lambda switches: any(_given(switches)),
        aliases=("poolside_v1",),
        signatures=(
            Signature(model="deepseek", template=r"\bthinking\b"),
            Signature(template=_THINKING_SWITCH, prompt=_thinks_only_if_asked),
        ),
    ),
    "qwen3": ReasoningFormat(
        is_on=_unless_switched_off,
        ended_by_call=True,
        aliases=("nemotron_v3", "granite_thinking_parser", "mimo", "zaya", "minicpmv"),
        signatures=(
            Signature(template=_THINKING_SWITCH),
            Signature(model="qwen3", prompt=_opens_reasoning, is_weak=True),
        ),
    ),
    # This row is safe for any model, since it takes effect only if the reply begins with the tag.
    "ripple": ReasoningFormat(
        start="closed",
        ended_by_call=True,
        signatures=(Signature(model="^(?!.*qwen3)", template="<think>", is_weak=True),),
    ),
}
