"""The torch engine's batch gives each job what transformers gives it alone."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, Phi3Config, Phi3ForCausalLM

from tests.support.engine_driver import Driver
from tests.support.small_model import config_for, short_question, small_model, torch_engine, weights
from tests.support.tiny_model import generated_alone, random_ids, tiny_model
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


SIZES = {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
LLAMA = {"intermediate_size": 32, "num_key_value_heads": 2, "head_dim": 8, "pad_token_id": 0}
WINDOW = {**LLAMA, "sliding_window": 5}
LATENT = {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 8}
SHARING = {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
SHARING |= {"num_kv_shared_layers": 2, "vocab_size_per_layer_input": 64}
KINDS = {
    "qwen3": LLAMA,
    "mistral": WINDOW,
    "gemma2": {**WINDOW, "attn_logit_softcapping": 2.0, "attn_implementation": "eager"},
    "gemma3n_text": WINDOW | SHARING,
    "gpt_oss": {**WINDOW, "num_local_experts": 4, "num_experts_per_tok": 2},  # attention sinks
    "gpt2": {},  # learned positions
    "bloom": {},  # ALiBi, in attention of its own
    "deepseek_v3": {**LATENT, "v_head_dim": 6, "num_key_value_heads": 4, "intermediate_size": 32},
}


@pytest.mark.parametrize("kind", KINDS)
async def test_each_kind_of_attention_comes_out_right_in_groups_and_from_a_prefix(kind):
    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, **SIZES | KINDS[kind], initializer_range=0.3)
    model = AutoModelForCausalLM.from_config(config).eval()
    prompts = [random_ids(200), [9], random_ids(12), [*random_ids(200)[:150], 5, 6]]
    lengths = [8, 8, 4, 4]
    expected = [generated_alone(model, *each) for each in zip(prompts, lengths, strict=True)]
    engine = engine_module.TorchEngine(model, config_for(), [])
    assert await run_staggered(engine, prompts, [0, 0, 2, 3], lengths) == expected


async def test_jobs_of_any_length_share_one_run_of_the_model_but_not_their_padding(monkeypatch):
    model, shapes, runs = tiny_model(), [], []
    engine = engine_module.TorchEngine(model, config_for(), [])
    for number, size in enumerate([2000, *[50] * 7]):
        await engine.add(Request(str(number), Prompt(random_ids(size)), [], GREEDY))
    while len(await engine.step()) < 8:
        pass
    await engine.step()

    def attend(query, key, *others, **options):
        assert not torch.backends.cuda.cudnn_sdp_enabled()
        shapes.append((len(key), key.shape[2] // 10 * 10))
        return plain(query, key, *others, **options)

    plain = torch.nn.functional.scaled_dot_product_attention
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", attend)
    model.register_forward_hook(lambda *_: runs.append(1))
    assert len(await engine.step()) == 8
    assert (runs, shapes) == ([1], [(7, 50), (1, 2000)] * 2)


async def test_running_jobs_get_a_token_at_every_step_of_a_long_prefill(monkeypatch):
    monkeypatch.setitem(engine_module._PREFILL_TOKENS, "cpu", 16)
    engine = engine_module.TorchEngine(tiny_model(), config_for(), [])
    await engine.add(Request("short", Prompt([3, 4]), [], GREEDY))
    await engine.step()
    await engine.add(Request("long", Prompt(random_ids(64)), [], GREEDY))
    heard = [[output.request_id for output in await engine.step()] for _ in range(4)]
    assert heard == [["short"]] * 3 + [["short", "long"]]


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


async def test_a_prefill_notes_progress_at_every_layer_and_stops_when_its_job_is_gone(monkeypatch):
    monkeypatch.setitem(engine_module._PREFILL_TOKENS, "cpu", 4)
    model, noted = tiny_model(), []
    engine = engine_module.TorchEngine(model, config_for(), [])
    for layer in model.model.layers:
        layer.register_forward_hook(lambda *_: noted.append(engine.last_progress_at))
    await engine.add(Request("long", Prompt(list(range(60))), [], GREEDY))
    assert await engine.step() == []
    assert 0 < noted[0] < noted[1]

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
        model, engine = await load_engine(EngineOptions(model=str(tmp_path), max_model_len=asked))
        assert model.context_length == expected
        driver = Driver("torch", model, engine)
        replies = [await driver.reply("sea " * 25, max_tokens=1) for _ in range(2)]
        assert (replies[1].cached_tokens > 0) == (asked is None)  # rescaled keys are not reused


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
async def test_greedy_output_on_a_gpu_equals_the_cpus():
    prompts, lengths = [list(range(3, 15)), [9, 8]], [12, 6]
    engine = engine_module.TorchEngine(tiny_model().cuda(), config_for(), [])
    outputs = await run_staggered(engine, prompts, [0, 3], lengths)
    assert outputs == [
        generated_alone(tiny_model(), *each) for each in zip(prompts, lengths, strict=True)
    ]
