"""Where reasoning ends in token ids, and telling the closer's token from its letters."""

import copy

import pytest

from tests.support.call_writers import WRITERS, make
from tests.support.corpus import fold
from tests.support.servers import SMALL_MODEL
from unspool.parsing import ReasoningTokens

CALL = WRITERS["hermes"]([("f", {"a": "</think>"})])


@pytest.fixture(scope="module")
def plain():
    """A tokenizer in which `</think>` is several tokens."""
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(SMALL_MODEL)


@pytest.fixture(scope="module")
def added(plain):
    """The same, with one token for `</think>`."""
    tokenizer = copy.deepcopy(plain)
    tokenizer.add_tokens(["</think>"])
    return tokenizer


@pytest.mark.parametrize("name", ["plain", "added"])
@pytest.mark.parametrize(
    ("format", "calls", "reasoning", "content"),
    [
        ("deepseek_r1", None, "潮 😀</think>", "Four."),
        ("deepseek_r1", "hermes", "<tool_call>{}</think>", "Four."),
        ("qwen3", "hermes", "Ask.\n", "<tool_call>\n"),
        ("mistral", None, "[THINK]Easy.[/THINK]", "Yes."),
        ("mistral", None, "", "Yes."),
        ("deepseek_v3", None, "", "Off.</think>"),
        (None, None, "", "Yes."),
        (
            "openai_gptoss",
            None,
            "<|channel|>analysis<|message|>A<|end|><|channel|>final<|message|>",
            "B",
        ),
    ],
)
@pytest.mark.model
def test_ids_divide_where_the_text_does(request, name, format, calls, reasoning, content):
    tokenizer = request.getfixturevalue(name)
    tokens = ReasoningTokens(format, tokenizer, tool_call_parser=calls)
    before, after = tokenizer.encode(reasoning), tokenizer.encode(content)

    assert tokens.extract_content_ids(before + after) == after
    if before:
        assert not tokens.is_reasoning_end(before[:-1])
        assert tokens.extract_content_ids(before[:-1]) == []
    watch, ids = tokens.watch(), before + after
    for count, token in enumerate(ids, start=1):
        assert watch.step(token) == tokens.is_reasoning_end(ids[:count])
    assert (watch.has_ended, watch.reasoning_tokens) == (True, len(before))


@pytest.mark.model
def test_reasoning_that_has_not_ended_counts_every_token(plain):
    watch, ids = ReasoningTokens("qwen3", plain).watch(), plain.encode("On and on")
    assert not watch.extend(ids)
    assert (watch.is_reasoning, watch.reasoning_tokens) == (True, len(ids))


@pytest.mark.model
def test_a_closed_prompt_has_no_reasoning(plain):
    ids = plain.encode("Yes.")
    assert ReasoningTokens("qwen3", plain, in_reasoning=False).extract_content_ids(ids) == ids


@pytest.mark.model
def test_where_the_closer_is_a_token_its_letters_close_nothing(plain, added):
    tokens, spelled = ReasoningTokens("deepseek_r1", added), plain.encode("A</think>B")
    assert not tokens.is_reasoning_end(spelled)
    assert tokens.is_reasoning_end([*spelled, tokens.closer_id])


@pytest.mark.parametrize(
    ("formats", "parts", "expected"),
    [
        (("deepseek_r1", None), ["A</think>B", "C", "D"], ("A</think>B", "C</think>D", [])),
        (("deepseek_r1", None), ["</thi", "C"], ("</thi", "C", [])),
        (("deepseek_v3", None), ["A", "B"], ("", "A</think>B", [])),
        (("mistral", None), ["A", "B"], ("", "A[/THINK]B", [])),
        (("openai_gptoss", None), ["<|channel|>analysis<|message|>A", "B"], ("A", "B", [])),
        (("minimax_m2_append_think", None), ["A", "B"], ("", "<think>A</think>B", [])),
        (("minimax_m2", "hermes"), [CALL, "B"], (CALL, "B", [])),
        (
            ("qwen3", "hermes"),
            [CALL + "A</think>B", "C"],
            ("", "A</think>BC", ['{"a": "</think>"}']),
        ),
        (("qwen3", "hermes"), CALL.split("</think>"), ("", "", ['{"a": "</think>"}'])),
        (("qwen3", "hermes"), ['<tool_call>{"a": "', 'B"}'], ("", '<tool_call>{"a": "B"}', [])),
    ],
)
@pytest.mark.parametrize("split", [list, lambda text: [text]], ids=["by character", "whole"])
def test_the_parser_tells_the_token_from_its_letters(formats, parts, expected, split):
    """The closer's token stands between the parts."""
    parser, events = make(*formats, closer_is_token=True), []
    for index, part in enumerate(parts):
        events += parser.feed_closer() if index else []
        events += [event for piece in split(part) for event in parser.feed(piece)]
    result = fold(events + parser.finish())
    arguments = [call.arguments for call in result.tool_calls]
    assert (result.reasoning, result.content, arguments) == expected
