"""The torch engine's batch gives each job what transformers gives it alone."""

import pytest
import torch
from transformers import MistralConfig, MistralForCausalLM, Phi3Config, Phi3ForCausalLM

from tests.support.small_model import config_for, short_question, small_model, torch_engine, weights
from unspool_workers.engines.base import Request
from unspool_workers.engines.loading import load_engine
from unspool_workers.engines.options import EngineOptions
from unspool_workers.engines.torch import engine as engine_module
from unspool_workers.models.base import Prompt
from unspool_workers.params import SamplingParams

pytestmark = pytest.mark.model

GREEDY = SamplingParams(temperature=0)


async def run_staggered(engine, prompts, starts, lengths):
    """Each prompt joins at its step, and leaves once it has its number of tokens."""
    outputs, step = {str(number): [] for number in range(len(prompts))}, 0
    while [len(ids) for ids in outputs.values()] != lengths:
        for number, start in enumerate(starts):
            if start == step:
                await engine.add(Request(str(number), Prompt(prompts[number]), [], GREEDY))
        for output in await engine.step():
            assert output.failure is None
            outputs[output.request_id] += output.token_ids
            if len(outputs[output.request_id]) == lengths[int(output.request_id)]:
                engine.abort(output.request_id)
        step += 1
    return list(outputs.values())


def generated_alone(model, prompt, length):
    ids = torch.tensor([prompt])
    options = {"do_sample": False, "max_new_tokens": length, "eos_token_id": None}
    return model.generate(ids, attention_mask=torch.ones_like(ids), **options)[
        0, len(prompt) :
    ].tolist()


async def test_greedy_output_equals_generate_while_jobs_join_and_leave(monkeypatch):
    monkeypatch.setitem(engine_module._PREFILL_TOKENS, "cpu", 48)  # so that one prompt takes two
    texts = [
        "Hi",
        "Why is the sea salty?",
        "Count on: " + "one, two, three, " * 7,
        "日本の首都は?",
        "Bye",
    ]
    prompts = [small_model().render(short_question(text)).ids for text in texts]
    lengths = [4, 10, 3, 5, 3]
    outputs = await run_staggered(torch_engine(), prompts, [0, 0, 2, 6, 11], lengths)
    assert outputs == [
        generated_alone(weights(), *each) for each in zip(prompts, lengths, strict=True)
    ]


def tiny_model():
    torch.manual_seed(0)
    config = MistralConfig(
        vocab_size=64, hidden_size=32, intermediate_size=64, num_hidden_layers=2,
        num_attention_heads=4, num_key_value_heads=2, sliding_window=5, initializer_range=0.5,
    )  # fmt: skip
    return MistralForCausalLM(config).eval()


async def test_a_sliding_window_and_a_one_token_prompt_come_out_right():
    model = tiny_model()
    prompts, lengths = [list(range(3, 15)), [9], [4, 5, 6], [7]], [12, 20, 8, 3]
    engine = engine_module.TorchEngine(model, config_for(), [])
    outputs = await run_staggered(engine, prompts, [0, 3, 3, 30], lengths)
    assert outputs == [generated_alone(model, *each) for each in zip(prompts, lengths, strict=True)]


async def test_a_prompt_that_the_model_fails_on_fails_alone():
    engine = engine_module.TorchEngine(tiny_model(), config_for(), [])
    await engine.add(Request("good", Prompt([3, 4]), [], GREEDY))
    await engine.add(Request("bad", Prompt([999, 4]), [], GREEDY))
    outputs = [output for _ in range(3) for output in await engine.step()]
    assert {(output.request_id, output.failure is None) for output in outputs} == {
        ("good", True),
        ("bad", False),
    }


async def test_a_prefill_shows_life_at_every_layer_and_stops_when_its_job_is_gone(monkeypatch):
    monkeypatch.setitem(engine_module._PREFILL_TOKENS, "cpu", 4)
    engine = engine_module.TorchEngine(tiny_model(), config_for(), [])
    await engine.add(Request("long", Prompt(list(range(60))), [], GREEDY))
    assert await engine.step() == [] and engine.last_progress_at > 0

    engine.abort("long")
    await engine.add(Request("short", Prompt([3, 4]), [], GREEDY))
    assert [output.request_id for output in await engine.step()] == ["short"]


async def test_a_longrope_model_is_held_to_its_original_context_unless_told_otherwise(tmp_path):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 2, "long_factor": [8.0] * 2}
    config = Phi3Config(
        vocab_size=49152, hidden_size=8, intermediate_size=8, num_hidden_layers=1,
        num_attention_heads=2, max_position_embeddings=512, original_max_position_embeddings=64,
        rope_parameters=rope,
    )  # fmt: skip
    Phi3ForCausalLM(config).save_pretrained(tmp_path)
    small_model().tokenizer.save_pretrained(tmp_path)
    for asked, expected in ((None, 64), (200, 200)):
        model, _ = await load_engine(EngineOptions(model=str(tmp_path), max_model_len=asked))
        assert model.context_length == expected


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
async def test_greedy_output_on_a_gpu_equals_the_cpus():
    prompts, lengths = [list(range(3, 15)), [9, 8]], [12, 6]
    engine = engine_module.TorchEngine(tiny_model().cuda(), config_for(), [])
    outputs = await run_staggered(engine, prompts, [0, 3], lengths)
    assert outputs == [
        generated_alone(tiny_model(), *each) for each in zip(prompts, lengths, strict=True)
    ]
