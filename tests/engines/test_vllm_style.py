"""Processors written for vLLM run on both engines that have logits, with a real model."""

from contextlib import aclosing

import pytest
import pytest_asyncio

from tests.support.engine_driver import Driver
from tests.support.real_vllm import SMALL_VLLM, START_TIMEOUT
from tests.support.servers import SMALL_MODEL
from unspool_workers.engines.loading import load_engine
from unspool_workers.engines.options import EngineOptions
from unspool_workers.runtime.errors import SetupError

pytestmark = [pytest.mark.model, pytest.mark.timeout(START_TIMEOUT)]
pytestmark += [pytest.mark.asyncio(loop_scope="module")]

ENGINES = ["torch", pytest.param("vllm", marks=pytest.mark.vllm)]
SLOTS = 4


def options_for(engine, *processors):
    return EngineOptions(
        model=SMALL_MODEL,
        engine=engine,
        max_num_seqs=SLOTS,
        max_model_len=512,
        dtype="float32",
        logits_processors=tuple(f"tests.support.vllm_style:{name}" for name in processors),
        vllm_arguments=SMALL_VLLM if engine == "vllm" else (),
    )


@pytest.mark.parametrize("engine", ENGINES)
async def test_an_attribute_that_unspool_lacks_stops_the_start(engine):
    with pytest.raises(SetupError) as error:
        await load_engine(options_for(engine, "Nosy"))
    assert "`tests.support.vllm_style:Nosy` failed to start" in str(error.value)
    assert "does not provide `vllm_config.cache_config`" in str(error.value)


@pytest_asyncio.fixture(scope="module", loop_scope="module", params=ENGINES)
async def driver(request):
    model, engine = await load_engine(options_for(request.param, "Pinned", "Scripted"))
    async with aclosing(engine):
        yield Driver(request.param, model, engine)


async def test_a_batch_processor_changes_only_the_jobs_that_ask(driver):
    pinned, plain, empty, bad = await driver.run(
        *(driver.request(extra_args=each) for each in ({"pin": 504}, None, {}, {"pin": "x"}))
    )
    assert pinned.ids == [504] * 5
    assert plain.ids == empty.ids != pinned.ids and len(plain.ids) == 5
    assert bad.failure.code == "invalid_request"
    assert str(bad.failure) == "`pin` is 'x', which is no token."


async def test_a_function_of_the_output_goes_on_after_a_takeover(driver):
    text = "Mauve owls hum."
    fields = {"extra_args": {"spell": text}, "max_tokens": 12}
    published = driver.model.tokenizer.encode(text)[:2]
    replies = await driver.run(
        driver.request(**fields), driver.request(published=published, **fields)
    )
    assert [(reply.text, reply.reason) for reply in replies] == [(text, "stop")] * 2


async def test_a_function_of_the_prompt_does_not_find_the_published_tokens_in_it(driver):
    fields = {"extra_args": {"recite": True}, "max_tokens": 4}
    fresh = driver.request(**fields)
    expected = fresh.prompt.ids[::-1][:4]
    replies = await driver.run(fresh, driver.request(published=expected[:2], **fields))
    assert [reply.ids for reply in replies] == [expected] * 2


async def test_a_job_takes_the_slot_of_another_in_a_full_batch(driver):
    engine = driver.engine
    requests = [driver.request(extra_args={"pin": 500 + n}, max_tokens=200) for n in range(6)]
    pins = {request.id: 500 + n for n, request in enumerate(requests)}

    async def hear_from(awaited):
        silent = {request.id for request in awaited}
        while silent:
            for output in await engine.step():
                assert output.failure is None and set(output.token_ids) <= {pins[output.request_id]}
                silent -= {output.request_id} if output.token_ids else set()

    for request in requests[:SLOTS]:
        await engine.add(request)
    await hear_from(requests[:SLOTS])
    for number in (0, 1):
        engine.abort(requests[number].id)
        await engine.add(requests[SLOTS + number])
        await hear_from(requests[number + 1 : SLOTS + number + 1])
    for request in requests:
        engine.abort(request.id)
