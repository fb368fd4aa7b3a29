"""The processor interface and the built-in processors, on made-up logits."""

import math
import random
from collections import Counter

import pytest
import torch

from unspool_workers.engines.torch.sampling import sample
from unspool_workers.logits import (
    BatchUpdate,
    LogitsProcessor,
    MoveDirectionality,
    ProcessorConfig,
    RowStates,
    SamplingParams,
)
from unspool_workers.logits.chain import ProcessorChain

pytestmark = pytest.mark.model

WIDTH, END = 12, 0
CONFIG = ProcessorConfig(tokenizer=None, vocab_size=WIDTH, stop_token_ids=(END,), max_num_seqs=8)


def random_request(rng):
    def token_ids(least, most):
        return rng.choices(range(WIDTH), k=rng.randint(least, most))

    params = SamplingParams(
        min_tokens=rng.randint(0, 5),
        min_p=rng.choice([0, 0.3]),
        presence_penalty=rng.choice([0, 0.7]),
        frequency_penalty=rng.choice([0, -0.4]),
        repetition_penalty=rng.choice([1, 1.6]),
        logit_bias={token: rng.choice([-2.0, 3.0]) for token in token_ids(0, 2)},
        stop_token_ids=[END],
    )
    return params, token_ids(1, 3), token_ids(0, 3)


def chain_with(*rows, custom=()):
    chain = ProcessorChain(CONFIG, torch.device("cpu"), custom)
    chain.update(BatchUpdate(len(rows), [], [(i, p, [1], []) for i, p in enumerate(rows)], []))
    return chain


def reference(scores, params, prompt, output):
    """One request on its own, with no state and no tensors."""
    for token in range(WIDTH):
        score = scores[token] + params.logit_bias.get(token, 0)
        if token in prompt + output:
            penalty = params.repetition_penalty
            score = score / penalty if score > 0 else score * penalty
        score -= params.frequency_penalty * output.count(token)
        scores[token] = score - params.presence_penalty * (token in output)
    if len(output) < params.min_tokens:
        scores[END] = -math.inf
    floor = params.min_p * math.exp(max(scores))
    return [score if math.exp(score) >= floor else -math.inf for score in scores]


def random_update(rng, rows):
    """Change `rows`, a list of requests, and return the update that says how."""
    held = dict(enumerate(rows))
    places = range(len(rows) + 2)
    removed = [row for row in rng.sample(places, rng.randint(0, 2)) if held.pop(row, None)]
    added = {row: random_request(rng) for row in rng.choices(places, k=rng.randint(0, 3))}
    held |= added
    moved = []
    for _ in range(rng.randint(0, 3)):
        (source, target), direction = rng.sample(places, 2), rng.choice(list(MoveDirectionality))
        if source in held and target in held:
            moved.append((source, target, direction))
            held[source], held[target] = held[target], held[source]
            if direction is MoveDirectionality.UNIDIRECTIONAL:
                del held[source]
    for hole in sorted(set(range(len(held))) - held.keys()):
        moved.append((max(held), hole, MoveDirectionality.UNIDIRECTIONAL))
        held[hole] = held.pop(max(held))
    rows[:] = [held[row] for row in range(len(held))]
    changes = (removed, [(row, *request) for row, request in added.items()], moved)
    return BatchUpdate(len(rows), *changes) if any(changes) else None


def test_random_adds_removes_moves_and_swaps_match_each_request_on_its_own():
    rng, noise = random.Random(0), torch.Generator().manual_seed(0)
    for step in range(900):
        if step % 6 == 0:
            chain, rows = chain_with(), []
        chain.update(random_update(rng, rows))
        logits = torch.randn(len(rows), WIDTH, generator=noise)
        expected = [
            reference(scores, *row) for scores, row in zip(logits.tolist(), rows, strict=True)
        ]
        result = chain.apply_temperature(chain.apply(logits), [1] * len(rows))
        assert not chain.failures
        for scores, wanted in zip(result.tolist(), expected, strict=True):
            assert scores == pytest.approx(wanted, abs=1e-5)
        for _, _, output in rows:
            output.append(rng.randrange(WIDTH))


class Moody(LogitsProcessor):
    """Favours token 7, and goes wrong in the way that a row's `extra_args` ask."""

    def __init__(self, config, device, is_pin_memory):
        self.rows = RowStates(self.state_for)

    def state_for(self, params, prompt_ids, output_ids):
        fault = (params.extra_args or {}).get("fault", "none")
        if fault == "on add":
            raise KeyError("on add")
        return fault

    def update_state(self, batch_update):
        self.rows.follow(batch_update)

    def apply(self, logits):
        for row, fault in self.rows.items():
            logits[row, 7] += 1
            if fault == "raise":
                logits.zero_()
                raise RuntimeError("boom")
            if fault in ("-inf", "nan"):
                logits[row] = float(fault)
        return None if "no result" in self.rows.values() else logits


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("on add", "Moody raised KeyError"),
        ("raise", "Moody raised RuntimeError('boom')"),
        ("no result", "must return logits"),
        ("-inf", "all were masked"),
        ("nan", "NaN"),
    ],
)
@pytest.mark.parametrize("temperature", [0, 0.01])
def test_a_processor_that_goes_wrong_fails_that_row_alone(fault, cause, temperature):
    good, bad = (
        SamplingParams(temperature=temperature, extra_args=a) for a in ({}, {"fault": fault})
    )
    chain = chain_with(good, bad, good, custom=[Moody])
    logits = torch.zeros(3, WIDTH)
    # With its bonus, token 7 wins only the first row. If it got the bonus twice, it would win both.
    logits[0, 3], logits[2, 3] = 0.5, 1.5

    tokens = sample(logits.clone(), [(good, 0), (bad, 0), (good, 0)], chain)
    assert (tokens[0], tokens[2]) == (7, 3)
    assert list(chain.failures) == [1]
    assert cause in str(chain.failures[1])

    chain.update(BatchUpdate(2, [1], [], [(2, 1, MoveDirectionality.UNIDIRECTIONAL)]))
    assert sample(logits[[0, 2]], [(good, 1), (good, 1)], chain) == [7, 3]
    assert not chain.failures


def test_an_argmax_invariant_processor_is_skipped_only_when_every_row_is_greedy():
    calls = []

    class Counting(Moody):
        def is_argmax_invariant(self):
            return True

        def apply(self, logits):
            calls.append(len(logits))
            return logits

    greedy, warm = SamplingParams(temperature=0), SamplingParams()
    for rows in ([greedy, greedy], [greedy, warm, greedy]):
        sample(
            torch.zeros(len(rows), WIDTH),
            [(r, 0) for r in rows],
            chain_with(*rows, custom=[Counting]),
        )
    assert calls == [3]


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, [0.5, 0.3, 0.15, 0.05]),
        ({"top_k": 2}, [0.625, 0.375, 0, 0]),
        ({"top_p": 0.9}, [0.526, 0.316, 0.158, 0]),
        ({"top_p": 0.01}, [1, 0, 0, 0]),
        ({"min_p": 0.5}, [0.625, 0.375, 0, 0]),
        ({"temperature": 0.5}, [0.685, 0.247, 0.062, 0.007]),
    ],
)
def test_tokens_are_drawn_with_the_right_probabilities(fields, expected):
    params = SamplingParams(seed=-5, **fields)
    chain = chain_with(*[params] * 3000)
    logits = torch.tensor([0.5, 0.3, 0.15, 0.05] + [0] * 8).log().repeat(3000, 1)
    counts = Counter(sample(logits, [(params, position) for position in range(3000)], chain))
    assert counts.keys() == {token for token, share in enumerate(expected) if share}
    assert [counts[token] / 3000 for token in range(4)] == pytest.approx(expected, abs=0.03)
