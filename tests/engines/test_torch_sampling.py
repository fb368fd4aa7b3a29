"""The torch engine's sampler: exact, repeatable, and with few waits for the device."""

from collections import Counter

import pytest
import torch
from torch.overrides import TorchFunctionMode
from transformers import TopKLogitsWarper, TopPLogitsWarper

from tests.support.engine_driver import Driver
from tests.support.small_model import config_for, small_model, torch_engine
from unspool_workers.engines.torch import sampling
from unspool_workers.logits import BatchUpdate
from unspool_workers.logits.chain import ProcessorChain
from unspool_workers.params import SamplingParams

pytestmark = pytest.mark.model

MIXED = [
    {"temperature": 0.6, "top_k": 20, "top_p": 0.95},
    {"temperature": 0},
    {"top_p": 0.3},
    {"temperature": 1.5},
    {"top_k": 300},
]


def sample(logits, rows):
    chain = ProcessorChain(config_for(), torch.device("cpu"))
    added = [(index, params, [], []) for index, (params, _) in enumerate(rows)]
    chain.update(BatchUpdate(len(rows), [], added, []))
    return sampling.sample(logits.clone(), rows, chain)


def random_logits(rows, size=1000):
    return torch.randn(rows, size, generator=torch.Generator().manual_seed(0)) * 2


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"temperature": 0.6, "top_k": 20, "top_p": 0.95},
        {"top_k": 3},
        {"top_k": 5000},
        {"top_p": 0.6},
        {"temperature": 4, "top_p": 0.03},  # so narrow that most rows end up sorted
        {"top_p": 1e-60},
    ],
)
def test_draws_follow_the_distribution_that_transformers_gives(fields):
    params, logits, draws = SamplingParams(seed=7, **fields), random_logits(1), 20_000
    scores = TopKLogitsWarper(params.top_k or 1000)(None, logits / params.temperature)
    expected = TopPLogitsWarper(params.top_p)(None, scores).softmax(1)[0] * draws
    tokens = sample(logits.expand(draws, -1), [(params, at) for at in range(draws)])
    seen = torch.tensor(tokens).bincount(minlength=1000)
    assert seen[expected == 0].sum() == 0
    assert ((seen - expected).abs() <= 4.5 * expected.sqrt() + 2).all()


def test_tokens_that_tie_with_the_last_of_the_top_k_are_kept():
    logits = torch.zeros(200, 1000)
    logits[:, [5, 300, 600, 999]] = torch.tensor([2.0, 1, 1, 1])
    params = SamplingParams(seed=1, top_k=2)
    assert set(sample(logits, [(params, at) for at in range(200)])) == {5, 300, 600, 999}


def test_a_rows_token_depends_on_neither_its_batch_nor_rounding():
    logits = random_logits(100)
    rows = [(SamplingParams(seed=n - 50, **MIXED[n % 5]), n) for n in range(100)]
    alone = [sample(logits[n : n + 1], [row])[0] for n, row in enumerate(rows)]
    assert sample(logits, rows) == alone
    assert sample(logits.flip(0) + logits * 1e-5, rows[::-1]) == alone[::-1]


def test_each_seed_and_position_has_noise_of_its_own():
    seeds = [-(2**63), -2, -1, 0, 1, 2**32, 2**63 - 1]
    rows = [(SamplingParams(seed=seed), at) for seed in seeds for at in range(6)]
    assert len(set(sample(torch.zeros(len(rows), 1 << 19), rows))) == len(rows)


@pytest.mark.parametrize("size", [5, 500])
def test_the_waits_for_the_device_do_not_grow_with_the_batch(monkeypatch, size):
    calls = Counter()

    class Counting(TorchFunctionMode):
        def __torch_function__(self, function, types, arguments=(), options=None):
            calls[function.__name__] += 1
            return function(*arguments, **options or {})

    monkeypatch.setattr(sampling, "_CPU_LOGITS", 1 << 30)  # all rows at once, as on a GPU
    rows = [(SamplingParams(seed=n, **MIXED[n % 5]), 0) for n in range(size)]
    logits = random_logits(size)
    with Counting():
        sample(logits, rows)
    reads = ("tolist", "item", "__int__", "__float__", "__bool__", "__index__", "nonzero", "cpu")
    assert 4 <= sum(calls[name] for name in reads) <= 8  # two of them are the processors'


async def test_a_seeded_job_repeats_in_a_batch_and_after_a_takeover():
    driver = Driver("torch", small_model(), torch_engine())
    fields = {"temperature": 1.5, "top_p": 0.95, "seed": 3, "max_tokens": 6}
    alone = await driver.reply(**fields)
    other, batched, continued = await driver.run(
        driver.request(**fields | {"seed": 4}),
        driver.request(**fields),
        driver.request(published=alone.ids[:3], **fields),
    )
    assert other.ids != alone.ids == batched.ids == continued.ids
