"""The grammar for everything after the reasoning: an answer, tool calls, or a choice of the two."""

from collections.abc import Mapping

from unspool.parsing.families.base import ToolFormat
from unspool.parsing.families.json_calls import BareJsonArray, JsonSequence
from unspool.parsing.families.literal_calls import Pythonic
from unspool.parsing.families.messages import Messages
from unspool.parsing.formats import find_formats, wrapper_of
from unspool.parsing.patterns import all_spellings
from unspool_schemas.chat import StructuredOutputs
from unspool_workers.grammars.calls import Calls, openers_of
from unspool_workers.grammars.lark import Grammar, any_text, one_of, quoted, regex, text_without
from unspool_workers.grammars.respelling import prepared
from unspool_workers.params import Constraint

_CALL_OBJECT = (
    r'\s*\{\s*("type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*"[^"]+"\s*,\s*"(parameters|arguments)"'
)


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
    if reasoning and reasoning.messages:
        last = _last_messages(grammar, reasoning.messages, answer, calls, constraint.forces_a_call)
        return grammar.source(_messages(grammar, reasoning.messages, after_reasoning, last))
    wrapper = all_spellings(*wrapper_of(reasoning, row))
    wrapping = f"{one_of(map(grammar.markup, wrapper))}{{0,2}}" if wrapper else ""
    if row and not answer and not constraint.forces_a_call:
        return grammar.source(_text_then_calls(grammar, row, f"{calls} {wrapping}", wrapper))

    choices = [answer] if answer else []
    if row:
        choices += [f"{grammar.markup(opener)} {calls}" for opener in openers_of(row)]
        if _bare_start(row) and not (answer and row.opener):
            choices.append(calls)
    body = grammar.rule(f"{wrapping} {one_of(choices)} {wrapping}")
    if reasoning and reasoning.answer_closer:
        opener = grammar.markup(reasoning.answer_opener and reasoning.answer_opener + "\n")
        body = f"({body} | {opener} {body} {grammar.markup(chr(10) + reasoning.answer_closer)})"
    # The parser drops leading newlines only after the reasoning's closer. Without reasoning they
    # would become part of the answer, so they are not allowed.
    return grammar.source(f"/\\n{{1,2}}/? {body}" if after_reasoning else body)


def _answer(grammar: Grammar, form: StructuredOutputs) -> str:
    if "json" in form:
        return grammar.json(prepared(form["json"]))
    return regex(form["regex"]) if "regex" in form else one_of(map(quoted, form["choice"]))


def _bare_start(row: ToolFormat) -> str:
    """A pattern for the start of calls that need no opener at the start of the content, or ""."""
    match row:
        case Pythonic(opener=""):
            return r"\s*\[\s*[^\s(\]]+\("
        case JsonSequence(closer=""):
            return _CALL_OBJECT
        case BareJsonArray():
            return rf"(?:(?s:.*){any_text(row.openers)})?\s*\[{_CALL_OBJECT}"
    return ""


def _text_then_calls(grammar: Grammar, row: ToolFormat, calls: str, wrapper: list[str]) -> str:
    """An expression that allows any text, but requires well-formed calls after an opener."""
    bare_start = _bare_start(row)
    if row.opener.isalpha():  # such a word also occurs in prose, so it counts only before an array
        text, start = text_without(wrapper), rf"(?s:.*){row.opener}\s*\["
    else:
        openers = () if isinstance(row, BareJsonArray) else row.openers
        text, start = text_without([*all_spellings(*openers), *wrapper]), bare_start
    if start:
        text += f" & ~{regex(start + '(?s:.*)')}"
    choices = [grammar.markup("", after=text), *([calls] if bare_start else [])]
    choices += [f"{grammar.markup(opener, after=text)} {calls}" for opener in openers_of(row)]
    wrapped = one_of(grammar.markup(each, after=text) for each in wrapper) + "*" if wrapper else ""
    return f"{wrapped} {one_of(choices)}"


def _messages(grammar: Grammar, row: Messages, in_reasoning: bool, last: str) -> str:
    """Any messages of reasoning, then `last`. With `in_reasoning`, the prompt began the first."""
    rest = grammar.markup(row.between_messages, after=text_without(row.body_ends))
    return f"{rest if in_reasoning else ''} ({grammar.markup(row.reasoning_header)} {rest})* {last}"


def _last_messages(
    grammar: Grammar, row: Messages, answer: str, calls: str, forces_a_call: bool
) -> str:
    header, text = grammar.markup(row.answer_header), text_without(row.body_ends)
    end = f"({grammar.markup(row.after_last_message)})?"
    choices = [f"{calls} {end}"] if calls else []
    if answer and not forces_a_call:
        choices.append(f"{header} {answer} {end}")
    elif not forces_a_call:
        ends = dict.fromkeys(("", row.after_last_message))
        choices += [f"{header} {grammar.markup(each, after=text)}" for each in ends]
        choices.append(f"{header} {grammar.markup(row.between_messages, after=text)} {calls} {end}")
    return one_of(choices)
