"""The grammar for everything after the reasoning: an answer, tool calls, or a choice of the two."""

from collections.abc import Mapping

from unspool.parsing.families.base import ToolFormat
from unspool.parsing.families.json_calls import JsonSequence
from unspool.parsing.families.named_calls import Pythonic
from unspool.parsing.formats import find_formats
from unspool_schemas.chat import StructuredOutputs
from unspool_workers.grammars.calls import Calls
from unspool_workers.grammars.lark import Grammar, one_of, quoted, regex, text_without
from unspool_workers.grammars.respelling import prepared
from unspool_workers.params import Constraint

# In these formats, a reply can begin with a call that has no opener. Each pattern matches the start
# of such a call.
_BARE_CALLS = {
    Pythonic: r"\s*\[\s*[^\s(\]]+\(",
    JsonSequence: r'\s*\{\s*("type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*"[^"]+"\s*,\s*'
    r'"(parameters|arguments)"',
}
_MESSAGE_ENDS = ("<|end|>", "<|call|>", "<|return|>", "<|start|>")


def reply_grammar(
    constraint: Constraint,
    reasoning_parser: str | None,
    tool_call_parser: str | None,
    after_reasoning: bool,
    special_tokens: Mapping[str, int],
) -> str:
    grammar = Grammar(special_tokens)
    reasoning, row = find_formats(reasoning_parser, tool_call_parser)
    calls = grammar.rule(Calls(grammar, row, constraint).after_opener()) if row else ""
    answer = _answer(grammar, constraint.answer) if constraint.answer else ""
    if reasoning and reasoning.has_channels:
        return grammar.source(_channels(grammar, answer, calls, constraint.forces_a_call))
    if row and not answer and not constraint.forces_a_call:
        return grammar.source(_text_then_calls(grammar, row, calls))

    choices = [answer] if answer else []
    if row:
        choices.append(f"{grammar.markup(row.opener)} {calls}")
        if isinstance(row, JsonSequence) and not answer:
            choices.append(calls)
    body = grammar.rule(one_of(choices))
    if reasoning and reasoning.answer_opener:
        opener = grammar.markup(reasoning.answer_opener + "\n")
        body = f"({body} | {opener} {body} {grammar.markup(chr(10) + reasoning.answer_closer)})"
    # The parser drops leading newlines only after the reasoning's closer. Without reasoning they
    # would become part of the answer, so they are not allowed.
    return grammar.source(f"/\\n{{1,2}}/? {body}" if after_reasoning else body)


def _answer(grammar: Grammar, form: StructuredOutputs) -> str:
    if "json" in form:
        return grammar.json(prepared(form["json"]))
    return regex(form["regex"]) if "regex" in form else one_of(map(quoted, form["choice"]))


def _text_then_calls(grammar: Grammar, row: ToolFormat, calls: str) -> str:
    """An expression that allows any text, but requires well-formed calls after an opener."""
    bare_start = _BARE_CALLS.get(type(row))
    text = text_without(row.openers)
    if bare_start:
        text += f" & ~{regex(bare_start + '(?s:.*)')}"
    choices = [grammar.markup("", after=text)]
    if row.opener:
        choices.append(f"{grammar.markup(row.opener, after=text)} {calls}")
    if bare_start:
        choices.append(calls)
    return one_of(choices)


def _channels(grammar: Grammar, answer: str, calls: str, forces_a_call: bool) -> str:
    text = text_without(_MESSAGE_ENDS)
    header = grammar.markup("<|channel|>analysis<|message|>")
    analysis = f"{header} {grammar.markup('<|end|><|start|>assistant', after=text)}"
    choices = [calls] if calls else []
    if not forces_a_call:
        final = answer or grammar.markup("", after=text)
        choices.append(f"{grammar.markup('<|channel|>final<|message|>')} {final}")
    return f"({analysis})* {one_of(choices)}"
