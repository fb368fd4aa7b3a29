"""What every engine promises. One that cannot do something must refuse it by name."""

import json
import re
from contextlib import aclosing
from http import HTTPStatus
from types import SimpleNamespace

import pytest
import pytest_asyncio

from tests.support.engine_driver import Driver
from tests.support.real_vllm import SMALL_VLLM, START_TIMEOUT
from tests.support.servers import SMALL_MODEL
from tests.support.small_model import forward_logprobs, small_model, torch_engine
from unspool_workers.engines.loading import default_engine, load_engine
from unspool_workers.engines.options import EngineOptions

pytestmark = [pytest.mark.model, pytest.mark.timeout(START_TIMEOUT)]
pytestmark += [pytest.mark.asyncio(loop_scope="module")]

SLOTS = 4
CITY = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo", "Lima"]}},
    "required": ["city"],
    "additionalProperties": False,
}
CITIES = ({"city": "Oslo"}, {"city": "Lima"})
ENGINES = [
    "echo",
    "torch",
    pytest.param("vllm", marks=pytest.mark.vllm),
    pytest.param("openai", marks=pytest.mark.vllm, id="upstream"),
]


@pytest_asyncio.fixture(scope="module", loop_scope="module", params=ENGINES)
async def driver(request):
    name, options = request.param, {}
    if name == "torch":
        model, engine = small_model(), torch_engine()
    else:
        if name == "vllm":
            options = {"vllm_arguments": SMALL_VLLM, "max_model_len": 512, "dtype": "float32"}
        elif name == "openai":
            options = {"upstream": request.getfixturevalue("vllm_serve").url}
        chosen = EngineOptions(model=SMALL_MODEL, engine=name, max_num_seqs=SLOTS, **options)
        model, engine = await load_engine(chosen)
    async with aclosing(engine):
        yield Driver(name, model, engine)


def only_on(driver, *names):
    if driver.name not in names:
        pytest.skip(f"does not apply to the {driver.name} engine")


def needs_a_model(driver):
    if driver.name == "echo":
        pytest.skip("the echo engine has no model")


def is_refused(driver, reply, words, by=("echo", "openai")):
    """Check that the engines in `by` refuse with these words, and that no other engine fails."""
    if driver.name not in by:
        assert reply.failure is None
        return False
    assert reply.failure.code == "invalid_request"
    assert words in str(reply.failure)
    return True


async def on_torch(**fields):
    return await Driver("torch", small_model(), torch_engine()).reply(**fields)


async def test_a_job_gives_the_same_tokens_in_a_batch_and_after_a_takeover(driver):
    alone = await driver.reply()
    other, batched, continued = await driver.run(
        driver.request("Count to ten, please.", max_tokens=3),
        driver.request(),
        driver.request(published=alone.ids[:2]),
    )
    assert (len(alone.ids), alone.reason, len(other.ids)) == (5, "length", 3)
    assert batched.ids == continued.ids == alone.ids


async def test_an_aborted_request_falls_silent_and_frees_its_slot(driver):
    engine = driver.engine
    long_text = "sea " * (100 if driver.name == "echo" else 1)  # echo ends where its prompt does
    long = driver.request(long_text, max_tokens=300, min_tokens=300)
    await engine.add(long)
    while not any(output.token_ids for output in await engine.step()):
        pass
    engine.abort(long.id)
    engine.abort("never added")
    after = driver.request(max_tokens=2)
    await engine.add(after)
    while not (heard := [o.request_id for o in await engine.step() if o.token_ids]):
        pass
    engine.abort(after.id)
    assert set(heard) == {after.id}
    assert engine.room(SLOTS) > 0


async def test_a_seed_repeats_a_sample_and_another_changes_it(driver):
    needs_a_model(driver)
    first, again, other = await driver.run(
        *(driver.request(temperature=1.9, seed=seed, max_tokens=3) for seed in (-2, -2, 2))
    )
    assert first.ids == again.ids != other.ids


async def test_top_k_top_p_and_min_p_can_each_leave_only_the_likeliest_token(driver):
    needs_a_model(driver)
    cuts = {"temperature": 0}, {"top_k": 1}, {"top_p": 1e-4}, {"min_p": 1.0}
    greedy, *cut = await driver.run(
        *(driver.request(**{"temperature": 1.9, "max_tokens": 2, **each}) for each in cuts)
    )
    assert [reply.ids for reply in cut] == [greedy.ids] * 3


async def test_a_temperature_beyond_vllms_range_works_or_is_refused(driver):
    needs_a_model(driver)
    greedy, hot = await driver.run(
        driver.request(max_tokens=2), driver.request(temperature=50, seed=1, max_tokens=2)
    )
    if not is_refused(driver, hot, "temperature"):
        assert hot.ids != greedy.ids


@pytest.mark.parametrize("others", [0, 1500])
async def test_a_bias_of_any_size_decides_the_token(driver, others):
    bias = dict.fromkeys(range(others if driver.name != "echo" else 0), -1) | {100: 100}
    reply = await driver.reply(logit_bias=bias, max_tokens=2)
    refusing = ["echo", "openai"] if others else ["echo"]
    if not is_refused(driver, reply, "`logit_bias`", by=refusing):
        assert reply.ids == [100, 100]


async def test_extra_args_are_refused_without_a_processor_to_read_them(driver):
    asking, empty = await driver.run(
        driver.request(extra_args={"ban": 1}), driver.request(extra_args={}, max_tokens=2)
    )
    assert is_refused(driver, asking, "no logits processor to read them", by=[driver.name])
    assert (empty.failure, len(empty.ids)) == (None, 2)


async def test_min_tokens_counts_the_tokens_from_before_a_takeover(driver):
    needs_a_model(driver)
    end = driver.model.stop_token_ids[0]
    fields = {"logit_bias": {end: 100}, "min_tokens": 3}
    replies = await driver.run(
        driver.request(**fields), driver.request(published=[504, 3426], **fields)
    )
    assert [(len(reply.ids), reply.ids[-1]) for reply in replies] == [(4, end)] * 2


async def test_a_frequency_penalty_remembers_the_tokens_from_before_a_takeover(driver):
    needs_a_model(driver)
    fields = {"logit_bias": {3426: 25}, "published": [3426] * 40, "max_tokens": 41}
    plain, penalised = await driver.run(
        driver.request(**fields), driver.request(frequency_penalty=2, **fields)
    )
    assert plain.ids[-1] == 3426 != penalised.ids[-1]


async def test_penalties_choose_the_same_tokens_as_on_torch(driver):
    only_on(driver, "vllm", "openai")
    fields = {"repetition_penalty": 1.8, "presence_penalty": 1, "frequency_penalty": 1}
    reply = await driver.reply(**fields)
    assert reply.ids == (await on_torch(**fields)).ids != (await on_torch()).ids


async def test_a_grammar_holds_beside_other_jobs_and_across_a_takeover(driver):
    fields = {"text": "Name a city.", "structured_outputs": {"json": CITY}, "max_tokens": 20}
    whole, plain = await driver.run(driver.request(**fields), driver.request(max_tokens=2))
    assert len(plain.ids) == 2
    if driver.name != "echo":  # which lets a constraint pass
        continued = await driver.reply(published=whole.ids[:4], **fields)
        assert (whole.reason, continued.reason) == ("stop", "stop")
        assert json.loads(whole.text) in CITIES
        assert json.loads(continued.text) in CITIES


async def test_a_grammar_goes_on_from_tokens_that_the_model_would_not_choose_or_fails(driver):
    needs_a_model(driver)
    spelt_out = [driver.model.tokenizer.convert_tokens_to_ids(letter) for letter in "Zur"]
    form = {"choice": ["Zurich", "Paris"]}
    reply = await driver.reply("Say Paris.", spelt_out, structured_outputs=form, max_tokens=9)
    if driver.name == "openai":
        assert "cannot resume a grammar" in str(reply.failure)
        assert reply.ids == spelt_out
    else:
        assert (reply.text, reply.reason) == ("Zurich", "stop")


async def test_min_tokens_yields_to_a_grammar_that_has_ended(driver):
    only_on(driver, "torch", "vllm")
    reply = await driver.reply(structured_outputs={"choice": ["a"]}, min_tokens=4)
    assert (reply.text, reply.reason) == ("a", "stop")


async def test_a_schema_that_cannot_be_enforced_fails_only_its_job(driver):
    needs_a_model(driver)
    bad, good = await driver.run(
        driver.request(structured_outputs={"regex": "(a"}), driver.request(max_tokens=1)
    )
    assert bad.failure.code == "invalid_request"
    assert (len(good.ids), good.failure) == (1, None)


async def test_a_thinking_budget_counts_the_tokens_from_before_a_takeover(driver):
    needs_a_model(driver)
    fields = {"reasoning_parser": "deepseek_r1", "thinking_token_budget": 3, "max_tokens": 6}
    reply = await driver.reply(published=[104, 105], **fields)
    if not is_refused(driver, reply, "`thinking_token_budget`"):
        assert reply.text == driver.model.tokenizer.decode(reply.ids[:3]) + "</think>"


async def test_a_forced_call_is_well_formed(driver):
    needs_a_model(driver)
    tools = [{"type": "function", "function": {"name": "go", "parameters": CITY, "strict": True}}]
    begun = driver.model.tokenizer.encode('<tool_call>[{"name": "go", "arguments": {"city": "')
    choice = {"type": "function", "function": {"name": "go"}}
    reply = await driver.reply(published=begun, tools=tools, tool_choice=choice, max_tokens=60)
    if not is_refused(driver, reply, "a forced call"):
        (call,) = json.loads(re.fullmatch(r"<tool_call>(.*)</tool_call>\s*", reply.text, re.S)[1])
        assert call["arguments"] in CITIES


async def test_explain_gives_the_models_own_probabilities_as_on_torch(driver):
    needs_a_model(driver)
    fields = {"structured_outputs": {"choice": ["zebra", "quay"]}, "repetition_penalty": 1.3}
    reply = await driver.reply(explain=True, **fields)
    if not is_refused(driver, reply, "`explain`"):
        expected = (await on_torch(explain=True, **fields)).enforcements
        assert [each.position for each in reply.enforcements] == [e.position for e in expected]
        assert expected[0].position == 0
        for ours, theirs in zip(reply.enforcements, expected, strict=True):
            assert ours.generated.id == reply.ids[ours.position]
            for got, wanted in ((ours.generated, theirs.generated), (ours.leading, theirs.leading)):
                assert got.token == wanted.token
                assert got.probability == pytest.approx(wanted.probability, rel=0.02)


async def test_a_prompt_that_was_seen_before_counts_as_cached(driver):
    needs_a_model(driver)
    first, second = (driver.request("The tide turns. " * 30, max_tokens=1) for _ in range(2))
    (cold,), (warm,) = await driver.run(first), await driver.run(second)
    assert cold.cached_tokens < 128 <= warm.cached_tokens <= len(second.prompt.ids)


async def test_there_is_no_room_while_long_prompts_wait_their_turn(driver):
    only_on(driver, "vllm")
    requests = [driver.request(f"{n} " + "wave " * 200, max_tokens=50) for n in range(3)]
    for request in requests:
        await driver.engine.add(request)
    await driver.engine.step()
    room = driver.engine.room(SLOTS - len(requests))
    for request in requests:
        driver.engine.abort(request.id)
    assert room == 0 < driver.engine.room(SLOTS)


@pytest.mark.gpu
async def test_with_a_gpu_vllm_is_the_default_and_runs_on_it(driver):
    only_on(driver, "vllm")
    import torch
    from vllm.platforms import current_platform

    if not torch.cuda.device_count():
        pytest.skip("there is no GPU")
    assert default_engine() == "vllm"
    assert not current_platform.is_cpu()


async def test_jobs_with_different_salts_share_no_cached_prefix(driver):
    only_on(driver, "torch", "vllm")
    text = "Tell me about salt. " * 12
    cached = [(await driver.reply(text, cache_salt=salt)).cached_tokens for salt in "aab"]
    assert cached[0] == cached[2] == 0 < cached[1]


@pytest.mark.parametrize(
    ("fault", "times", "outcome"),
    [
        ("error", 2, "length"),
        ("error", 9, "engine_error"),
        ("busy", 2, "length"),
        ("busy", 9, None),
    ],
)
async def test_a_job_goes_on_when_vllm_says_to_try_again(
    driver, monkeypatch, fault, times, outcome
):
    only_on(driver, "vllm")
    from vllm.exceptions import GracefulHTTPError

    async def generate_or_fail(*arguments):
        if not next(faults, False):
            async with aclosing(generate(*arguments)) as results:
                async for result in results:
                    yield result
        elif fault == "busy":
            raise GracefulHTTPError("Too many wait.", HTTPStatus.SERVICE_UNAVAILABLE)
        else:
            yield SimpleNamespace(outputs=[SimpleNamespace(token_ids=[], finish_reason="error")])

    generate, faults = driver.engine._llm.generate, iter([True] * times)
    monkeypatch.setattr(driver.engine._llm, "generate", generate_or_fail)
    if outcome:
        reply = await driver.reply(max_tokens=2)
        assert (reply.reason or reply.failure.code) == outcome
    else:
        await driver.engine.add(request := driver.request())
        assert [output.is_stalled for output in await driver.engine.step()] == [True]
        driver.engine.abort(request.id)


def assert_scores_are_raw(scores, ids, expected, count):
    assert len(scores) == len(ids)
    for score, token_id, row in zip(scores, ids, expected, strict=False):
        values, top_ids = row.topk(count)
        assert score.logprob == pytest.approx(row[token_id].item(), abs=1e-3)
        assert [each for each, _ in score.top] == top_ids.tolist()
        assert [value for _, value in score.top] == pytest.approx(values.tolist(), abs=1e-3)


@pytest.mark.parametrize(
    "shaping",
    [
        {"temperature": 1.9, "seed": 3, "repetition_penalty": 1.5, "logit_bias": {504: 9}},
        {"structured_outputs": {"regex": "[0-9]{9}"}},
    ],
    ids=["sampled", "masked"],
)
async def test_logprobs_are_the_models_raw_ones(driver, shaping):
    needs_a_model(driver)
    request = driver.request(logprobs=3, max_tokens=4, **shaping)
    reply, plain = await driver.run(request, driver.request(max_tokens=2))
    if request.params.constraint and is_refused(driver, reply, "`logprobs` under a constraint"):
        return
    expected = forward_logprobs([*request.prompt.ids, *reply.ids])[len(request.prompt.ids) - 1 :]
    assert_scores_are_raw(reply.scores, reply.ids, expected, 3)
    assert plain.scores == []


async def test_a_prompt_is_scored_whole_even_if_it_is_cached(driver):
    needs_a_model(driver)
    text = " ".join(f"tide {number}" for number in range(70))  # longer than one piece of a prefill
    first = await driver.reply(text, max_tokens=1)
    request = driver.request(text, prompt_logprobs=2, max_tokens=0)
    continued = driver.request(text, first.ids, prompt_logprobs=2, logprobs=0, max_tokens=2)
    reply, later = await driver.run(request, continued)
    ids, expected = request.prompt.ids[1:], forward_logprobs(request.prompt.ids)
    assert_scores_are_raw(reply.prompt_scores, ids, expected, 2)
    ranks = [1 + (row > row[each]).sum().item() for row, each in zip(expected, ids, strict=False)]
    assert [s.rank for s in reply.prompt_scores] == pytest.approx(ranks, rel=0.01, abs=1)
    assert (later.prompt_scores, [score.top for score in later.scores]) == (None, [[]])


async def test_ignore_eos_goes_past_the_end_token_without_forbidding_it(driver):
    needs_a_model(driver)
    (end,) = driver.model.stop_token_ids
    bias = {"logit_bias": {end: 100}, "max_tokens": 3}
    ended, going_on, stopped = await driver.run(
        driver.request(**bias),
        driver.request(**bias, ignore_eos=True),
        driver.request(logit_bias={504: 100}, stop_token_ids=[504], ignore_eos=True),
    )
    assert (ended.ids, going_on.ids, stopped.ids) == ([end], [end] * 3, [504])
