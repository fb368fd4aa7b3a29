"""When the grammar starts, and how the thinking budget closes reasoning."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from llguidance import LLParserLimits

from tests.support.small_model import config_for, tokenizer_with
from tests.support.strict_tools import TOOLS
from unspool_workers.grammars import matcher
from unspool_workers.logits import BatchUpdate
from unspool_workers.logits.constraint_processor import ConstraintProcessor, vocabulary_for
from unspool_workers.logits.constraint_state import ConstraintState, allows
from unspool_workers.params import Constraint, ReplyFormat, SamplingParams
from unspool_workers.runtime.errors import Unenforceable

pytestmark = pytest.mark.model

OBJECT = {"json": {"type": "object"}}


@cache
def vocabulary(*markers):
    return vocabulary_for(config_for(tokenizer_with(*markers) if markers else None))


def params_for(answer=OBJECT, reasoning="deepseek_r1", budget=None):
    return SamplingParams(
        constraint=answer and Constraint(answer=answer),
        thinking_token_budget=budget,
        reply_format=ReplyFormat(reasoning_parser=reasoning),
    )


def next_texts(words, params, ids):
    allowed = np.unpackbits(ConstraintState(words, params, ids).mask(), bitorder="little")
    return {words.text_of(i) for i in allowed[: words.table.vocab_size].nonzero()[0].tolist()}


@pytest.mark.parametrize("markers", [(), ("</think>",)])
def test_reasoning_is_free_but_cannot_end_the_job_and_then_the_grammar_starts(markers):
    words, params = vocabulary(*markers), params_for()
    thinking = next_texts(words, params, words.spell("Let me"))
    assert {" think", "{", "\n"} <= thinking and "<|im_end|>" not in thinking

    answering = next_texts(words, params, words.spell("Hm.</think>"))
    assert '{"' in answering and all(text[0] in "\n{" for text in answering)
    assert next_texts(words, params, words.spell("Hm.</think>\n\n{}")) == {"<|im_end|>"}


def test_a_closer_that_has_a_token_is_not_closed_by_its_letters():
    words = vocabulary("</think>")
    spelled_out = words.spell("Hm</") + words.spell("think>")
    assert " so" in next_texts(words, params_for(), spelled_out)


def test_the_closers_last_token_cannot_also_begin_the_answer():
    words = vocabulary()
    allowed = next_texts(words, params_for(), words.spell("Hm</think"))
    assert {text for text in allowed if text.startswith(">")} == {">"}
    assert '>"' in next_texts(words, params_for(), words.spell("Hm</b"))


def test_a_format_that_starts_closed_may_think_or_answer_at_once():
    words, params = vocabulary(), params_for(reasoning="hunyuan_a13b")
    assert {text[0] for text in next_texts(words, params, [])} == {"<", "{"}
    assert {"think", "answer"} <= next_texts(words, params, words.spell("<"))
    assert " so" in next_texts(words, params, words.spell("<think>Hm"))
    assert " so" not in next_texts(words, params, words.spell('{"a":'))
    whole = words.spell("<think>Hm</think>\n<answer>\n{}\n</answer>")
    assert next_texts(words, params, whole) == {"<|im_end|>"}


@pytest.mark.parametrize("markers", [(), ("<tool_call>",)])
def test_a_call_opener_that_ends_reasoning_starts_the_grammar(markers):
    words = vocabulary(*markers)
    params = SamplingParams(
        constraint=Constraint(tools=TOOLS, forces_a_call=True),
        reply_format=ReplyFormat(reasoning_parser="qwen3", tool_call_parser="hermes"),
    )
    assert next_texts(words, params, words.spell("I will call <tool_call>")) == {"\n"}


@pytest.mark.parametrize("markers", [(), ("</think>",)])
@pytest.mark.parametrize("answer", [None, OBJECT])
@pytest.mark.parametrize("thought", ["one two three four", "one two three </"])
def test_a_spent_budget_forces_the_closer_even_when_half_is_written(markers, answer, thought):
    words, params = vocabulary(*markers), params_for(answer, budget=4)
    ids = words.spell(thought)
    early = ConstraintState(words, params, ids[:3]).mask()
    assert len(ids) == 4 and (early is None or allows(early, ids[3]))
    while not words.tokenizer.decode(ids).endswith("</think>"):
        (forced,) = next_texts(words, params, ids)  # a new state each time, as after a takeover
        ids += words.spell(forced)
    kept = thought if markers else thought.removesuffix("</")
    assert words.tokenizer.decode(ids) == kept + "</think>"


def test_a_state_rebuilt_at_any_token_gives_the_same_masks():
    words, params = vocabulary(), params_for(budget=40)
    whole, live = words.spell('So 日本.</think>\n{"a": ["🌊", 1.5]}'), []
    state = ConstraintState(words, params, live)
    for token_id in whole:
        assert (state.mask() == ConstraintState(words, params, live.copy()).mask()).all()
        assert allows(state.mask(), token_id)
        live.append(token_id)


def test_whitespace_in_json_is_bounded():
    words = vocabulary()
    after_a_space = next_texts(words, params_for(reasoning=None), words.spell('{"a": '))
    assert not any(text[0].isspace() for text in after_a_space)


@pytest.mark.parametrize(
    ("answer", "reason"),
    [
        ({"json": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json": {"not": {}, "x-guidance": {"lenient": True}}}, '"not"|Unsatisfiable'),
        ({"json": {"type": "string", "minLength": 5, "maxLength": 2}}, "minLength"),
        ({"json": {"type": "strng"}}, "strng"),
        ({"json": {"$ref": "other.json"}}, "other.json"),
        ({"json": {"description": "x" * (1 << 20)}}, "limit"),
        ({"regex": "(?=a)b"}, "look-around"),
        ({"regex": "(a"}, "unclosed"),
    ],
)
def test_what_cannot_be_enforced_is_refused_with_the_reason(answer, reason):
    with pytest.raises(Unenforceable, match=reason) as error:
        ConstraintState(vocabulary(), params_for(answer), [])
    assert "%json" not in str(error.value)


def test_tables_and_grammars_are_built_once_however_many_threads_ask(monkeypatch):
    words, params = vocabulary(), params_for({"regex": "once+"}, reasoning=None)
    assert vocabulary_for(config_for()) is words
    monkeypatch.setattr(words, "_compile", Mock(wraps=words._compile))
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(lambda _: ConstraintState(words, params, []), range(32)))
    assert words._compile.call_count == 1


@pytest.mark.parametrize("markers", [(), ("</think>",)])
@pytest.mark.parametrize("budget", [None, 4])
def test_a_drafts_masks_are_those_of_its_real_tokens_and_leave_no_trace(markers, budget):
    words, params = vocabulary(*markers), params_for(budget=budget)
    ids = [*words.spell("Hm é日"), *words.spell("</think>"), *words.spell('{"a": [1, "é日"]}')]
    real = [ConstraintState(words, params, ids[:n]).mask() for n in range(len(ids) + 1)]
    valid = next((n for n, token_id in enumerate(ids) if not allows(real[n], token_id)), len(ids))
    assert valid == len(ids) or budget
    state = ConstraintState(words, params, output := [])
    for start in range(valid):
        masks = state.masks_along(ids[start : start + 4], state.mask())
        expected = real[start + 1 : min(start + 4, valid) + 1]
        assert [mask.tobytes() for mask in masks] == [mask.tobytes() for mask in expected]
        assert state.masks_along([-1, ids[start]], state.mask()) == []
        assert state.mask().tobytes() == real[start].tobytes()
        output.append(ids[start])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("padding", [0, 37])
def test_a_mask_reaches_logits_of_any_type_and_width(dtype, padding):
    config = replace(config_for(), vocab_size=config_for().vocab_size + padding)
    processor = ConstraintProcessor(config, torch.device("cpu"), False)
    rows = [params_for({"choice": ["a", "b"]}, None), SamplingParams(), params_for()]
    processor.update_state(BatchUpdate(3, [], [(i, p, [], []) for i, p in enumerate(rows)], []))
    allowed = processor.apply(torch.ones(3, config.vocab_size, dtype=dtype)) == 1
    assert config.tokenizer.decode(allowed[0].nonzero().ravel()) == "ab"
    assert allowed.sum(1).tolist()[1:] == [config.vocab_size, config.vocab_size - padding - 1]


def test_a_row_that_sits_a_step_out_goes_on_with_the_state_that_it_had(monkeypatch):
    words, params = vocabulary(), params_for({"choice": ["ab", "cd"]}, None)
    processor = ConstraintProcessor(
        replace(config_for(), max_num_seqs=2), torch.device("cpu"), False
    )
    made = Mock(wraps=ConstraintState)
    monkeypatch.setattr("unspool_workers.logits.constraint_processor.ConstraintState", made)

    def allowed_after(output):
        processor.update_state(BatchUpdate(1, [], [(0, params, [], output)], []))
        scores = processor.apply(torch.zeros(1, words.table.vocab_size))
        return {words.text_of(i) for i in scores[0].isfinite().nonzero()[:, 0].tolist()}

    first, second = [], []
    assert allowed_after(first) == allowed_after(second) >= {"a", "c"}
    first += words.spell("a")
    second += words.spell("c")
    assert (allowed_after(first), allowed_after(second), made.call_count) == ({"b"}, {"d"}, 2)

    allowed_after([])  # a third job: only as many are kept as can run
    assert (allowed_after(first), made.call_count) == ({"b"}, 4)


def test_a_job_that_runs_a_shared_grammar_into_a_limit_fails_alone(monkeypatch):
    monkeypatch.setattr(matcher, "_LIMITS", LLParserLimits(max_lexer_states=1000))
    words = vocabulary()
    hard = "[a-z ]*[a-m][a-z ]{20}"  # whose lexer needs a state for nearly every token
    params = params_for({"regex": f"ok [0-9]+|X={hard}"}, None)
    running = words.spell("ok ")
    innocent = ConstraintState(words, params, running)
    innocent.mask()
    with pytest.raises(Unenforceable, match="too many states"):
        ConstraintState(words, params, words.spell("X=ab")).mask()
    running += words.spell("1")
    for state in (innocent, ConstraintState(words, params, running)):
        assert allows(state.mask(), words.spell("2")[0])


@pytest.mark.parametrize(
    "markers", [(), ("</think>", "<minimax:tool_call>", "</minimax:tool_call>")]
)
@pytest.mark.parametrize(("name", "may_end"), [("lock-up", True), ("unknown", False)])
def test_minimax_may_end_after_valid_calls_although_it_forgot_its_closer(markers, name, may_end):
    words = vocabulary(*markers)
    params = SamplingParams(
        constraint=Constraint(tools=TOOLS),
        reply_format=ReplyFormat(reasoning_parser="minimax_m2", tool_call_parser="minimax_m2"),
    )
    text = f'So.\n<minimax:tool_call>\n<invoke name="{name}">\n</invoke>\n</minimax:tool_call>'
    ids = words.tokenizer.encode(text, add_special_tokens=False)
    assert ("<|im_end|>" in next_texts(words, params, ids)) == may_end
    assert "<|im_end|>" not in next_texts(words, params, ids + words.spell(" Or not"))


@pytest.mark.parametrize("text", ["<|im_end|>", "a<|im_end|>b", "<|im_start|></think>x"])
def test_fixed_text_that_spells_a_control_token_is_written_in_letters(text):
    words, ids = vocabulary("</think>"), []
    params = params_for({"choice": [text]}, reasoning=None)
    while not allows(mask := ConstraintState(words, params, ids).mask(), words.stop_token_ids[0]):
        ids.append(int(np.unpackbits(mask, bitorder="little").argmax()))
    assert words.tokenizer.decode(ids, skip_special_tokens=True) == text


def test_a_reply_that_skips_its_reasoning_starts_the_grammar():
    words, params = vocabulary("<|open|>", "<|close|>", "<|sep|>"), params_for(reasoning="kimi_k3")
    answering = next_texts(words, params, words.spell("<|open|>response<|sep|>"))
    assert '{"' in answering and " so" not in answering
