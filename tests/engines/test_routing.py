"""Which settings vLLM applies itself, and when it can have no bridge. That needs no vLLM."""

from types import SimpleNamespace as Config

import pytest
from msgspec.structs import replace

from unspool_workers.engines.base import Request
from unspool_workers.engines.sampling_fields import sampling_fields
from unspool_workers.engines.vllm.routing import (
    bridged_fields,
    route_for,
    support_with,
    why_no_bridge,
)
from unspool_workers.models.base import Prompt
from unspool_workers.params import Constraint, SamplingParams
from unspool_workers.runtime.errors import JobFailure

pytestmark = pytest.mark.model  # routing.py imports torch

FORM = Constraint(answer={"regex": "a+"})
COUNTING = SamplingParams(presence_penalty=1, frequency_penalty=0.5)


def route(params, output_ids=(), has_processors=False, is_speculative=False):
    request = Request("", Prompt([1]), list(output_ids), params)
    return route_for(request, has_processors, is_speculative)


def test_ordinary_settings_need_no_bridge_even_after_a_takeover():
    ordinary = SamplingParams(min_tokens=9, min_p=0.1, logit_bias={1: 1}, repetition_penalty=1.2)
    assert route(ordinary, [2]) == route(COUNTING) == "native"
    assert route(ordinary, has_processors=True) == "processing"


def test_a_constrained_job_needs_only_masks_and_gets_no_seed():
    params = replace(COUNTING, constraint=FORM, temperature=0.6, min_tokens=3, is_seeded=False)
    assert (route(params), route(replace(params, explain=True))) == ("masks", "processing")
    fields = bridged_fields(Request("", Prompt([1]), [], params), "masks", "folder", False)
    names = ("temperature", "presence_penalty", "min_tokens", "seed")
    assert [fields[name] for name in names] == [0.6, 1, 0, None]


def test_under_speculation_only_what_needs_more_than_a_mask_is_refused():
    support, params = support_with(None, is_speculative=True), replace(COUNTING, constraint=FORM)
    support.check(params)
    assert route(params, [2], is_speculative=True) == "masks"
    with pytest.raises(JobFailure, match="`explain`: under speculative decoding"):
        support.check(replace(params, explain=True))


def test_past_penalties_go_through_the_bridge_or_else_as_a_bias():
    continued = Request("", Prompt([1]), [2, 2, 3], COUNTING)
    assert route(COUNTING, continued.output_ids) == "processing"
    bridged = bridged_fields(continued, "processing", "folder", penalises_first=True)
    assert (bridged["logit_bias"], bridged["presence_penalty"]) == (None, 0)
    assert sampling_fields(continued)["logit_bias"] == {2: -2, 3: -1.5}


def vllm_config(speculates=False, is_diffusion=False, shards_sampling=False):
    return Config(
        speculative_config=speculates,
        use_v2_model_runner=False,
        model_config=Config(is_diffusion=is_diffusion),
        parallel_config=Config(
            world_size_across_dp=8, enable_batch_sharded_sampling=shards_sampling
        ),
    )


@pytest.mark.parametrize(
    ("settings", "bridges", "words"),
    [
        ({"speculates": True}, None, "speculative decoding"),
        ({"is_diffusion": True}, None, "diffusion"),
        ({"shards_sampling": True}, None, "--enable-batch-sharded-sampling"),
        ({}, 4, "same machine"),  # of 8 workers, so those that sample may have no bridge
    ],
)
def test_a_vllm_that_would_skip_the_bridge_is_known_to_have_none(settings, bridges, words):
    assert words in why_no_bridge(vllm_config(**settings), bridges)


def test_a_vllm_has_a_bridge_if_every_worker_made_one():
    assert why_no_bridge(vllm_config()) is why_no_bridge(vllm_config(), 8) is None
