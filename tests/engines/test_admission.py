"""How many prompts may wait for vLLM, from its own figures. That needs no vLLM."""

from types import SimpleNamespace as Figures

import pytest

from unspool_workers.engines.vllm.admission import AdmissionWindow


def admission_after(*reports, cache_tokens=1 << 20):
    """One report for each engine: its waiting requests, and the share of its cache in use."""
    config = Figures(
        parallel_config=Figures(data_parallel_size=len(reports)),
        scheduler_config=Figures(max_num_batched_tokens=2048),
        cache_config=Figures(kv_cache_size_tokens=cache_tokens),
    )
    admission = AdmissionWindow(config)
    for engine, (waiting, in_use) in enumerate(reports):
        admission.note_step(engine, Figures(num_waiting_reqs=waiting, kv_cache_usage=in_use))
    return admission


@pytest.mark.parametrize(
    ("reports", "is_full"),
    [
        ([(1, 0.91)], True),
        ([(1, 0.9)], False),
        ([(0, 1.0)], False),
        ([(1, 1.0), (1, 0.85)], True),
        ([(0, 1.0), (1, 1.0)], False),
    ],
)
def test_vllm_is_full_only_with_a_queue_and_over_nine_tenths_of_its_cache_in_use(reports, is_full):
    assert admission_after(*reports).is_full() is is_full


@pytest.mark.parametrize(
    ("reports", "cache_tokens", "window"),
    [
        ([(0, 0.0)], 1 << 20, 16),  # two steps of 2,048 tokens, in prompts of 256
        ([(0, 0.5)], 6144, 12),
        ([(0, 1.0)], 2048, 8),
        ([(0, 0.5)], None, 16),
        ([(1, 0.0)], 1 << 20, 0),
        ([(0, 0.0), (1, 0.0)], 1 << 20, 32),
        ([(0, 0.25), (0, 0.75)], 4096, 16),
    ],
)
def test_the_window_is_what_two_steps_and_the_cache_have_room_for(reports, cache_tokens, window):
    assert admission_after(*reports, cache_tokens=cache_tokens).window() == window


def test_long_prompts_narrow_the_window_unless_they_were_cached():
    admission = admission_after((0, 0.0))
    for _ in range(50):
        admission.note_prefill(10_000)
    assert admission.window() == 8
    for _ in range(32):  # four such windows
        admission.note_prefill(16)
    assert admission.window() > 200


def test_the_last_figures_of_an_idle_vllm_no_longer_count():
    admission = admission_after((3, 1.0))
    admission.note_idle()
    assert (admission.is_full(), admission.window()) == (False, 16)
