"""A job's text depends only on its tokens: not on flushes, and not on takeovers."""

from itertools import cycle

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.servers import SMALL_MODEL
from unspool import Enforcement, TokenChoice
from unspool_schemas.tokens import Closing, Delta, decode_record, encode_record
from unspool_workers.engines.base import Output
from unspool_workers.generator.decoder import OutputDecoder
from unspool_workers.generator.plan import Plan
from unspool_workers.models.base import Prompt
from unspool_workers.models.byte_model import ByteModel
from unspool_workers.params import ReplyFormat, SamplingParams
from unspool_workers.parser.transcriber import JobFacts, Transcriber
from unspool_workers.runtime.errors import JobFailure

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=200)

CLOSER = "</think>"
SPELLED = ("</", "think", ">")
CALL = '<tool_call>{"name": "tide", "arguments": {}}</tool_call>'
LETTERS = "ab é日🌊"

# How many tokens each engine step brings, and what follows that step.
schedules = st.lists(
    st.tuples(st.integers(1, 3), st.sampled_from(["wait", "flush", "takeover"])), min_size=1
)
EVERY_TOKEN = [(1, "takeover")]
ALL_AT_ONCE = [(10_000, "flush")]


@pytest.fixture(scope="module")
def smol():
    from unspool_workers.models.hf_model import HfModel

    model = HfModel(SMALL_MODEL)
    model.tokenizer.add_tokens([CLOSER])
    return model


@pytest.fixture(scope="module", params=["bytes", pytest.param("smol", marks=pytest.mark.model)])
def model(request):
    return ByteModel() if request.param == "bytes" else request.getfixturevalue("smol")


def ids_of(model, *pieces):
    encode = model.tokenizer.encode
    return [token for piece in pieces for token in encode(piece, add_special_tokens=False)]


def plan_for(model, stop=(), **params):
    return Plan(
        model.fingerprint, Prompt(ids_of(model, "Hi\n")), list(stop), SamplingParams(**params)
    )


def generate(model, plan, ids, schedule):
    """The records that reach Redis. A takeover starts from nothing but those."""
    decoder = OutputDecoder(plan, model)
    records = [decoder.opening]
    for count, then in cycle(schedule):
        end = decoder.token_count + count
        output = Output("", ids[decoder.token_count : end], "stop" if end >= len(ids) else None)
        if not decoder.defer(output):
            decoder.accept(output)
        if decoder.closing or then != "wait":
            records += [decode_record(encode_record(record)) for record in decoder.take_records()]
        if decoder.closing:
            return records
        if then == "takeover":
            decoder = OutputDecoder(plan, model, records[1:])
    raise AssertionError


def parsed(records):
    transcriber = Transcriber("job", JobFacts(tools=[{"function": {"name": "tide"}}]))
    return transcriber.result_of([e for record in records for e in transcriber.events_of(record)])


def expected(model, ids, stop, max_tokens):
    """Text, token count and reason, by decoding every prefix whole."""
    for count in range(1, min(len(ids), max_tokens) + 1):
        text = model.tokenizer.decode(ids[:count], skip_special_tokens=False)
        is_last = count in (len(ids), max_tokens)
        # A tokenizer may keep whole characters back, behind an unfinished one.
        if text.endswith("\ufffd") and not is_last:
            continue
        if starts := [text.find(string) for string in stop if string in text]:
            return text[: min(starts)], count, "stop"
    return text, count, "length" if count == max_tokens else "stop"


@seeded
@given(
    pieces=st.lists(st.text(LETTERS, min_size=1, max_size=6), min_size=1, max_size=8),
    stop=st.lists(st.text(LETTERS, min_size=1, max_size=4), max_size=3),
    max_tokens=st.integers(1, 80),
    schedule=schedules,
)
def test_text_and_stop_strings_survive_any_flushes_and_takeovers(
    model, pieces, stop, max_tokens, schedule
):
    ids = ids_of(model, *pieces)
    records = generate(model, plan_for(model, stop, max_tokens=max_tokens), ids, schedule)
    result, count = parsed(records), sum(len(delta.ids) for delta in records[1:-1])
    assert (result.content, count, result.finish_reason) == expected(model, ids, stop, max_tokens)
    assert [token for delta in records[1:-1] for token in delta.ids] == ids[:count]


@seeded
@given(data=st.data(), schedule=schedules)
def test_tokens_that_make_no_valid_text_decode_as_they_would_whole(model, data, schedule):
    fragments = [*ids_of(model, "é日🌊 🌊\ufffd a"), *range(120, 200)]
    ids = data.draw(st.lists(st.sampled_from(fragments), min_size=1, max_size=30))
    result = parsed(generate(model, plan_for(model), ids, schedule))
    assert result.content == model.tokenizer.decode(ids, skip_special_tokens=False)


@pytest.mark.model
def test_a_stop_string_behind_an_unfinished_character_is_still_cut(smol):
    first = ids_of(smol, " 🌊")[0]
    assert smol.tokenizer.decode([first]) == " \ufffd"
    plan = plan_for(smol, ["a "], max_tokens=3)
    result = parsed(generate(smol, plan, [*ids_of(smol, "b", "a"), first], EVERY_TOKEN))
    assert (result.content, result.finish_reason) == ("b", "stop")


def test_text_waits_only_while_it_may_begin_a_stop_string():
    decoder = OutputDecoder(plan_for(ByteModel(), ["END"]), ByteModel())
    shown = []
    for byte in b"aENEx":
        decoder.accept(Output("", [byte]))
        shown.append(decoder.take_records()[0].text)
    assert shown == ["a", "", "", "EN", "Ex"]


@pytest.mark.parametrize("schedule", [EVERY_TOKEN, ALL_AT_ONCE])
def test_stop_strings_count_only_after_min_tokens(schedule):
    model = ByteModel()
    records = generate(model, plan_for(model, ["."], min_tokens=4), list(b"a.b.c.d"), schedule)
    assert parsed(records).content == "a.b.c"


@pytest.mark.model
def test_a_stop_token_is_counted_but_not_shown_and_frees_what_was_held(smol):
    plan = plan_for(smol, ["ab"], stop_token_ids=smol.stop_token_ids)
    ids = [*ids_of(smol, "a"), smol.stop_token_ids[0], *ids_of(smol, "b")]
    result = parsed(generate(smol, plan, ids, EVERY_TOKEN))
    assert (result.content, result.usage.completion_tokens) == ("a", 2)


def test_nothing_counts_after_the_end():
    choice = TokenChoice("a", 97, 0.5)
    forced = tuple(Enforcement(position, choice, choice) for position in (0, 2))
    decoder = OutputDecoder(plan_for(ByteModel(), max_tokens=2), ByteModel())
    decoder.accept(Output("", list(b"abc"), details=forced))
    decoder.accept(Output("", list(b"d"), "stop"))
    assert decoder.take_records() == [
        Delta(list(b"ab"), "ab", details=forced[:1]),
        Closing("finished", "length"),
    ]


def test_a_failure_keeps_the_text_that_was_held():
    decoder = OutputDecoder(plan_for(ByteModel(), ["END"]), ByteModel())
    decoder.accept(Output("", list(b"aEN"), failure=JobFailure("engine_error", "Why.")))
    assert decoder.take_records() == [
        Delta(list(b"aEN"), "aEN"),
        Closing("failed", "engine_error", "Why."),
    ]


def reasoning_plan(model, reasoning, stop=(), calls=None):
    return plan_for(
        model, stop, reply_format=ReplyFormat(reasoning_parser=reasoning, tool_call_parser=calls)
    )


words = st.lists(st.sampled_from([("a",), ("🌊",), ("<",), SPELLED]), max_size=5).map(
    lambda groups: [piece for group in groups for piece in group]
)


@seeded
@given(
    thought=words,
    answer=words,
    # These never match, but hold back the text before, within and after the closer.
    stop=st.lists(st.sampled_from(["a</think>!", "</think>a!", "think>!", ">!", "<!"]), max_size=2),
    schedule=schedules,
)
@pytest.mark.model
def test_only_the_closers_own_token_ends_reasoning(smol, thought, answer, stop, schedule):
    answer = [*answer, CLOSER]  # a second one is only text
    ids = ids_of(smol, *thought, CLOSER, *answer)
    records = generate(smol, reasoning_plan(smol, "deepseek_r1", stop), ids, schedule)
    result = parsed(records)
    assert records[0].closer_is_token
    assert (result.reasoning, result.content) == ("".join(thought), "".join(answer))
    assert result.usage.reasoning_tokens == len(ids_of(smol, *thought)) + 1


@pytest.mark.parametrize("schedule", [EVERY_TOKEN, ALL_AT_ONCE])
def test_without_such_a_token_the_letters_end_reasoning(schedule):
    model = ByteModel()
    plan = reasoning_plan(model, "deepseek_r1")
    result = parsed(generate(model, plan, ids_of(model, "é", *SPELLED, "b"), schedule))
    assert (result.reasoning, result.content, result.usage.reasoning_tokens) == ("é", "b", 10)


@pytest.mark.parametrize("stop", [CLOSER, "think>", ">b"])
@pytest.mark.model
def test_the_closer_is_no_part_of_the_answer_so_no_stop_string_matches_in_it(smol, stop):
    plan = reasoning_plan(smol, "deepseek_r1", [stop])
    result = parsed(generate(smol, plan, ids_of(smol, "a", CLOSER, "b"), EVERY_TOKEN))
    assert (result.reasoning, result.content, result.finish_reason) == ("a", "b", "stop")


@seeded
@given(
    pieces=st.lists(st.sampled_from(["<think>", CLOSER, *SPELLED, "a", "\n", "🌊", CALL])),
    reasoning=st.sampled_from(["qwen3", "minimax_m2", "minimax_m2_append_think", "hunyuan_a13b"]),
    stop=st.lists(st.sampled_from(["</think>a", ">\n", "a<"]), max_size=1),
    schedule=schedules,
)
def test_any_reply_parses_as_if_it_were_published_at_once(model, pieces, reasoning, stop, schedule):
    plan, ids = reasoning_plan(model, reasoning, stop, "hermes"), ids_of(model, *pieces)
    whole = parsed(generate(model, plan, ids, ALL_AT_ONCE))
    assert parsed(generate(model, plan, ids, schedule)) == whole


@pytest.mark.parametrize("at_a_time", range(1, 40, 3))
@pytest.mark.parametrize(
    ("reasoning", "thought"),
    [
        ("deepseek_r1", "é</think>"),
        ("mistral", "[THINK]é[/THINK]"),
        ("openai_gptoss", "<|channel|>analysis<|message|>é<|end|><|channel|>final<|message|>"),
    ],
)
def test_reasoning_tokens_are_counted_alike_however_many_wait(reasoning, thought, at_a_time):
    model, schedule = ByteModel(), [*[(1, "wait")] * at_a_time, (1, "flush")]
    ids = ids_of(model, thought, "🌊 \n" * 10)
    result = parsed(generate(model, reasoning_plan(model, reasoning), ids, schedule))
    assert result.usage.reasoning_tokens == len(thought.encode())


THOUGHT = "They wrote Q: and\n\nmore."


@pytest.mark.parametrize("schedule", [EVERY_TOKEN, [(1, "flush")], [(3, "takeover")], ALL_AT_ONCE])
@pytest.mark.parametrize(
    ("reasoning", "before_answer"),
    [
        ("deepseek_r1", f"{THOUGHT}</think>\n\n"),
        ("qwen3", f"<think>\n{THOUGHT}\n</think>\n\n"),
        ("mistral", f"[THINK]{THOUGHT}[/THINK]"),
        ("gemma4", f"<|channel>thought\n{THOUGHT}<channel|>"),
        ("hunyuan_a13b", f"<think>\n{THOUGHT}\n</think>\n<answer>\n"),
        (
            "openai_gptoss",
            f"<|channel|>analysis<|message|>{THOUGHT}<|end|><|start|>assistant"
            "<|channel|>final<|message|>",
        ),
    ],
)
def test_stop_strings_end_only_the_answer(model, reasoning, before_answer, schedule):
    stops = ["Q:", "\n", "<", "[", "er>"]
    plan = reasoning_plan(model, reasoning, stops)
    result = parsed(generate(model, plan, ids_of(model, before_answer + "Four.Q: Five"), schedule))
    assert (result.reasoning, result.content, result.finish_reason) == (THOUGHT, "Four.", "stop")


@pytest.mark.parametrize("schedule", [EVERY_TOKEN, ALL_AT_ONCE])
def test_a_stop_string_counts_in_an_answer_that_at_first_looked_like_reasoning(model, schedule):
    plan = reasoning_plan(model, "mistral", ["TH"])
    assert parsed(generate(model, plan, ids_of(model, "[THIS] is it"), schedule)).content == "["


@pytest.mark.parametrize("schedule", [EVERY_TOKEN, ALL_AT_ONCE])
@pytest.mark.parametrize(
    ("shown", "text"), [([], "ab"), ([1], "a<|im_start|>b"), (None, "a<|im_start|>b")]
)
@pytest.mark.model
def test_control_tokens_have_text_only_if_the_plan_says_so(smol, shown, text, schedule):
    plan = msgspec.structs.replace(plan_for(smol), shown_control_ids=shown)
    result = parsed(generate(smol, plan, ids_of(smol, "a", "<|im_start|>", "b"), schedule))
    assert (result.content, result.usage.completion_tokens) == (text, 3)


@pytest.mark.parametrize(("first", "reason"), [('{"a": }', "stop"), ("{}", "tool_calls")])
def test_with_one_call_allowed_the_finish_reason_goes_by_that_call(first, reason):
    model = ByteModel()
    plan = plan_for(model, reply_format=ReplyFormat(tool_call_parser="hermes"))
    records = generate(model, plan, ids_of(model, CALL.replace("{}", first), CALL), ALL_AT_ONCE)
    transcriber = Transcriber("job", JobFacts(tools=[{"function": {}}], parallel_tool_calls=False))
    events = [event for record in records for event in transcriber.events_of(record)]
    assert transcriber.result_of(events).finish_reason == reason


@pytest.mark.parametrize("schedule", [EVERY_TOKEN, [(3, "takeover")], ALL_AT_ONCE])
def test_stop_strings_skip_reasoning_and_headers_that_follow_content(schedule):
    model = ByteModel()
    messages = {"commentary": "Let me see", "analysis": "a. b", "final": "Four. Five"}
    text = "<|end|><|start|>assistant".join(
        f"<|channel|>{channel}<|message|>{body}" for channel, body in messages.items()
    )
    plan = reasoning_plan(model, "openai_gptoss", [".", "assistant"])
    result = parsed(generate(model, plan, ids_of(model, text), schedule))
    assert (result.reasoning, result.content) == ("a. b", "Let me see\nFour")
