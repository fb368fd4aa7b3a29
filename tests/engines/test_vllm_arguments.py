"""The config that real vLLM makes of our options. No engine is started."""

import pytest

from tests.support.real_vllm import SMALL_VLLM, START_TIMEOUT
from tests.support.servers import SMALL_MODEL
from unspool_workers.engines.options import EngineOptions
from unspool_workers.engines.vllm.admission import AdmissionWindow
from unspool_workers.engines.vllm.routing import why_no_bridge
from unspool_workers.runtime.errors import SetupError

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(START_TIMEOUT)]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("--enforce-eagre", "--enforce-eagre"),
        ("--config settings.yaml", "would override --config"),
        ("--config=settings.yaml", "would override --config"),
        ("--model other", "named twice"),
        ("--override-generation-config.max_new_tokens 9", "Set `max_tokens`"),
    ],
)
def test_an_option_that_vllm_cannot_be_given_is_named(arguments, words):
    from unspool_workers.engines.vllm.arguments import vllm_config

    with pytest.raises(SetupError, match=words):
        vllm_config(EngineOptions(model=SMALL_MODEL, vllm_arguments=tuple(arguments.split())))


def test_every_stage_of_a_pipeline_must_have_a_bridge():
    from unspool_workers.engines.vllm.arguments import vllm_config

    given = (*SMALL_VLLM, "--pipeline-parallel-size", "2")
    config, _ = vllm_config(EngineOptions(model=SMALL_MODEL, max_num_seqs=4, vllm_arguments=given))
    assert [bool(why_no_bridge(config, bridges)) for bridges in (1, 2)] == [True, False]


def test_admission_and_routing_read_vllms_own_config_and_figures():
    from vllm.v1.metrics.stats import SchedulerStats

    from unspool_workers.engines.vllm.arguments import vllm_config

    options = EngineOptions(model=SMALL_MODEL, max_num_seqs=4, vllm_arguments=SMALL_VLLM)
    config, _ = vllm_config(options)
    assert why_no_bridge(config) is why_no_bridge(config, 1) is None

    admission = AdmissionWindow(config)
    admission.note_step(0, SchedulerStats(num_waiting_reqs=0, kv_cache_usage=0.5))
    assert (admission.is_full(), admission.window()) == (False, 8)
    admission.note_step(0, SchedulerStats(num_waiting_reqs=1, kv_cache_usage=0.95))
    assert (admission.is_full(), admission.window()) == (True, 0)
