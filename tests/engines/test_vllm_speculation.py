"""Constraints under n-gram speculation on real vLLM."""

import json
from contextlib import aclosing

import pytest

from tests.support.engine_driver import Driver
from tests.support.real_vllm import SMALL_VLLM, START_TIMEOUT
from tests.support.servers import SMALL_MODEL
from tests.support.small_model import small_model, torch_engine
from unspool_workers.engines.loading import load_engine
from unspool_workers.engines.options import EngineOptions

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(2 * START_TIMEOUT)]

NGRAMS = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 2}
# The prompt's own words are the drafts. The form takes the first few, and forbids the next.
PROMPT = "Repeat: red green blue red green blue red green blue"
FORM = {"regex": "red green blue red green pink( red green pink)?"}


async def test_drafts_are_accepted_as_far_as_the_grammar_allows():
    arguments = (*SMALL_VLLM, "--speculative-config", json.dumps(NGRAMS))
    options = EngineOptions(
        model=SMALL_MODEL,
        engine="vllm",
        max_num_seqs=4,
        max_model_len=512,
        dtype="float32",
        vllm_arguments=arguments,
    )
    model, engine = await load_engine(options)
    async with aclosing(engine):
        driver = Driver("vllm", model, engine)
        fields = {"structured_outputs": FORM, "max_tokens": 14}
        sizes, emit = [], engine._emit
        engine._emit = lambda output: (sizes.append(len(output.token_ids)), emit(output))
        reply = await driver.reply(PROMPT, **fields)
        if not getattr(engine._llm.vllm_config, "use_v2_model_runner", True):
            assert "first model runner takes no logits processors" in str(reply.failure)
            return
        expected = await Driver("torch", small_model(), torch_engine()).reply(PROMPT, **fields)
        assert (reply.text, reply.reason) == (expected.text, "stop") and max(sizes) > 1

        sampled = await driver.reply(PROMPT, temperature=1, seed=1, **fields)
        assert sampled.text.startswith("red green blue red green pink") and sampled.reason == "stop"
