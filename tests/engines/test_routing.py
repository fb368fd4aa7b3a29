"""Which settings vLLM applies itself, and when it can have no bridge. That needs no vLLM."""

from types import SimpleNamespace as Config

import pytest

from unspool_workers.engines.base import Request
from unspool_workers.engines.sampling_fields import sampling_fields
from unspool_workers.engines.vllm.routing import (
    bridged_fields,
    need_for_bridge,
    should_bridge,
    why_no_bridge,
)
from unspool_workers.models.base import Prompt
from unspool_workers.params import SamplingParams

pytestmark = pytest.mark.model  # routing.py imports torch

COUNTING = SamplingParams(presence_penalty=1, frequency_penalty=0.5)


def test_ordinary_settings_need_no_bridge_even_after_a_takeover():
    ordinary = SamplingParams(min_tokens=9, min_p=0.1, logit_bias={1: 1}, repetition_penalty=1.2)
    assert not should_bridge(Request("", Prompt([1]), [2], ordinary))
    assert not should_bridge(Request("", Prompt([1]), [], COUNTING))


def test_past_penalties_go_through_the_bridge_or_else_as_a_bias():
    continued = Request("", Prompt([1]), [2, 2, 3], COUNTING)
    assert should_bridge(continued) and need_for_bridge(COUNTING) is None
    bridged = bridged_fields(continued, "box", penalises_first=True)
    assert (bridged["logit_bias"], bridged["presence_penalty"]) == (None, 0)
    assert sampling_fields(continued)["logit_bias"] == {2: -2, 3: -1.5}


def vllm_config(speculates=False, is_diffusion=False):
    return Config(
        speculative_config=speculates,
        model_config=Config(is_diffusion=is_diffusion),
        parallel_config=Config(world_size_across_dp=8),
    )


@pytest.mark.parametrize(
    ("settings", "bridges", "words"),
    [
        ({"speculates": True}, None, "speculative decoding"),
        ({"is_diffusion": True}, None, "diffusion"),
        (
            {},
            4,
            "same machine",
        ),  # a pipeline's first stage is here, and the one that samples is not
    ],
)
def test_a_vllm_that_would_skip_the_bridge_is_known_to_have_none(settings, bridges, words):
    assert words in why_no_bridge(vllm_config(**settings), bridges)


def test_a_vllm_whose_every_worker_signed_in_has_a_bridge():
    assert why_no_bridge(vllm_config()) is why_no_bridge(vllm_config(), 8) is None
