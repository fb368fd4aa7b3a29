"""Reshapes: functions that put a conversation into another form, for templates that need it.

No reshape drops text or modifies its input. fitting.py chooses which ones to apply.
"""

import json
import re
from collections.abc import Callable, Iterator
from functools import partial
from itertools import groupby, pairwise
from typing import Any

from unspool_workers.models.history import Turn

Reshape = Callable[[list[Turn]], list[Turn]]

_INSTRUCTIONS = ("system", "developer")
_SHORT_ID = re.compile("[A-Za-z0-9]{9}")


def calls_as_text(turns: list[Turn]) -> list[Turn]:
    """Turn calls and results into ordinary text, for a template that does not support tools."""

    def as_text(turn: Turn) -> Turn:
        if turn["role"] == "tool":
            return _result_from_user(turn)
        calls = [_json(call["function"]) for call in turn.get("tool_calls", ())]
        return _without(turn, "tool_calls") | {"content": _joined([turn["content"], *calls])}

    return [as_text(turn) for turn in turns]


def stray_results_from_user(turns: list[Turn]) -> list[Turn]:
    """Turn tool results that follow no call into user messages.

    A history that was truncated can begin with such results.
    """
    reshaped: list[Turn] = []
    for turn, results in with_results(turns):
        reshaped += [_result_from_user(turn) if turn["role"] == "tool" else turn, *results]
    return reshaped


def results_in_call_order(turns: list[Turn]) -> list[Turn]:
    """Sort tool results into the order of their calls.

    Most templates write no ids, so only a result's position shows which call it answers.
    """
    reshaped: list[Turn] = []
    for turn, results in with_results(turns):
        matched = sorted(_matched(turn.get("tool_calls", []), results), key=lambda pair: pair[0])
        reshaped += [turn, *(result for _, result in matched)]
    return reshaped


def short_ids(turns: list[Turn]) -> list[Turn]:
    """Give every call and result an id of nine letters or digits, as Mistral's templates need."""
    reshaped: list[Turn] = []
    for turn, results in with_results(turns):
        calls = turn.get("tool_calls", [])
        ids = [
            call["id"] if _SHORT_ID.fullmatch(call.get("id", "")) else f"c{len(reshaped):05}{i:03}"
            for i, call in enumerate(calls)
        ]
        renamed = [call | {"id": id_} for call, id_ in zip(calls, ids, strict=True)]
        reshaped.append(turn | {"tool_calls": renamed} if calls else turn)
        reshaped += [result | {"tool_call_id": ids[i]} for i, result in _matched(calls, results)]
    return reshaped


def named_results(turns: list[Turn]) -> list[Turn]:
    reshaped: list[Turn] = []
    for turn, results in with_results(turns):
        calls = turn.get("tool_calls", [])
        reshaped.append(turn)
        reshaped += [
            {"name": calls[i]["function"]["name"]} | r for i, r in _matched(calls, results)
        ]
    return reshaped


def one_call_a_turn(turns: list[Turn]) -> list[Turn]:
    """Split a turn with several calls into one turn for each, followed by that call's result."""
    reshaped: list[Turn] = []
    for turn, results in with_results(turns):
        calls = turn.get("tool_calls", [])
        if len(calls) < 2:
            reshaped += [turn, *results]
            continue
        pairs = [[{"role": "assistant", "content": "", "tool_calls": [call]}] for call in calls]
        pairs[0] = [turn | {"tool_calls": calls[:1]}]
        for index, result in _matched(calls, results):
            pairs[index].append(result)
        reshaped += [each for pair in pairs for each in pair]
    return reshaped


def instructions_from_system(turns: list[Turn]) -> list[Turn]:
    """Give developer messages the system's role, and merge the instructions at the start."""
    first = _first_of_conversation(turns)
    turns = _as_system(turns)
    return [_merged(turns[:first]), *turns[first:]] if first else turns


def without_developer_role(turns: list[Turn]) -> list[Turn]:
    """Give developer messages the system's role. A late one causes no merge, to keep the prefix."""
    is_at_start = any(t["role"] == "developer" for t in turns[: _first_of_conversation(turns)])
    return instructions_from_system(turns) if is_at_start else _as_system(turns)


def _as_system(turns: list[Turn]) -> list[Turn]:
    return [turn | {"role": "system"} if turn["role"] == "developer" else turn for turn in turns]


def late_instructions_from_user(turns: list[Turn]) -> list[Turn]:
    """Make user messages of the instructions that come after the conversation has begun.

    They keep their place. At the start they would change the prompt's prefix, and spoil its cache.
    """
    first = _first_of_conversation(turns)
    return [*turns[:first], *instructions_from_user(turns[first:])]


def instructions_from_user(turns: list[Turn]) -> list[Turn]:
    return [turn | {"role": "user"} if turn["role"] in _INSTRUCTIONS else turn for turn in turns]


def _join_neighbours(role: str, turns: list[Turn]) -> list[Turn]:
    reshaped: list[Turn] = []
    for is_of_role, group in groupby(turns, lambda turn: turn["role"] == role):
        neighbours = list(group)
        reshaped += [_merged(neighbours)] if is_of_role and len(neighbours) > 1 else neighbours
    return reshaped


joined_system_turns = partial(_join_neighbours, "system")
joined_user_turns = partial(_join_neighbours, "user")
joined_assistant_turns = partial(_join_neighbours, "assistant")


def text_before_calls(turns: list[Turn]) -> list[Turn]:
    """Split a turn that has both text and calls into two turns.

    Some templates write a turn's calls or its text, but never both.
    """
    reshaped: list[Turn] = []
    for turn in turns:
        if turn["content"] and "tool_calls" in turn:
            reshaped.append(_without(turn, "tool_calls"))
            turn = {"role": "assistant", "content": "", "tool_calls": turn["tool_calls"]}
        reshaped.append(turn)
    return reshaped


def text_with_results(turns: list[Turn]) -> list[Turn]:
    """Move the text of a turn with calls into its first result.

    This is for templates that never write both text and calls, and that also reject the two
    assistant turns in a row that `text_before_calls` makes.
    """
    reshaped: list[Turn] = []
    for turn, results in with_results(turns):
        if turn["content"] and results:
            note = f"Said with this call: {turn['content']}"
            results[0] = results[0] | {"content": _joined([note, results[0]["content"]])}
            turn = turn | {"content": ""}
        reshaped += [turn, *results]
    return reshaped


def user_speaks_first(turns: list[Turn]) -> list[Turn]:
    first = _first_of_conversation(turns)
    if first < len(turns) and turns[first]["role"] == "user":
        return turns
    return [*turns[:first], {"role": "user", "content": ""}, *turns[first:]]


def user_speaks_last(turns: list[Turn]) -> list[Turn]:
    return [*turns, {"role": "user", "content": ""}] if turns[-1]["role"] == "assistant" else turns


def assistant_speaks_after_results(turns: list[Turn]) -> list[Turn]:
    reshaped = turns[:1]
    for before, turn in pairwise(turns):
        if before["role"] == "tool" and turn["role"] == "user":
            reshaped.append({"role": "assistant", "content": ""})
        reshaped.append(turn)
    return reshaped


def arguments_as_text(turns: list[Turn]) -> list[Turn]:
    return [with_arguments(turn, _json) for turn in turns]


def null_beside_calls(turns: list[Turn]) -> list[Turn]:
    """Set empty content to null in turns with calls.

    Some of DeepSeek's templates write calls only if the content is null.
    """
    return [t | {"content": t["content"] or None} if "tool_calls" in t else t for t in turns]


def empty_reasoning(turns: list[Turn]) -> list[Turn]:
    """Give every reply a reasoning field. K2 Horizon's template fails on one that has none."""
    return [{"reasoning_content": ""} | t if t["role"] == "assistant" else t for t in turns]


def with_arguments(turn: Turn, change: Callable[[Any], Any]) -> Turn:
    calls = [
        call | {"function": call["function"] | {"arguments": change(call["function"]["arguments"])}}
        for call in turn.get("tool_calls", ())
    ]
    return turn | {"tool_calls": calls} if calls else turn


def with_results(turns: list[Turn]) -> Iterator[tuple[Turn, list[Turn]]]:
    """Each turn, with the results that follow it if it has calls."""
    start = 0
    while start < len(turns):
        end = start + 1
        while "tool_calls" in turns[start] and end < len(turns) and turns[end]["role"] == "tool":
            end += 1
        yield turns[start], turns[start + 1 : end]
        start = end


def _first_of_conversation(turns: list[Turn]) -> int:
    return next((i for i, t in enumerate(turns) if t["role"] not in _INSTRUCTIONS), len(turns))


def _matched(calls: list[dict[str, Any]], results: list[Turn]) -> Iterator[tuple[int, Turn]]:
    """Yield each result with its call's index: by id if ids are unique, or else by position."""
    indexes = {call["id"]: index for index, call in enumerate(calls) if "id" in call}
    if len(indexes) < len(calls):
        indexes = {}
    for position, result in enumerate(results):
        yield indexes.get(result.get("tool_call_id"), min(position, len(calls) - 1)), result


def _merged(turns: list[Turn]) -> Turn:
    merged = turns[0] | {"content": _joined([turn["content"] for turn in turns])}
    if calls := [call for turn in turns for call in turn.get("tool_calls", ())]:
        merged["tool_calls"] = calls
    if reasoning := _joined([turn.get("reasoning", "") for turn in turns]):
        merged["reasoning"] = merged["reasoning_content"] = reasoning
        merged["thinking"] = "" if calls and merged["content"] else reasoning
    return merged


def _result_from_user(result: Turn) -> Turn:
    return {"role": "user", "content": f"Tool result: {result['content']}"}


def _without(turn: Turn, key: str) -> Turn:
    return {name: value for name, value in turn.items() if name != key}


def _joined(texts: list[str]) -> str:
    return "\n\n".join(filter(None, texts))


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
