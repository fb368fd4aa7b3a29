"""The bridge's own bookkeeping. It knows nothing of vLLM, so it needs none."""

import math
import random
from contextlib import ExitStack

import pytest
import torch

from tests.support.processors import Obedient
from tests.support.small_model import config_for
from tests.support.vllm_style import Nosy
from unspool_workers.engines.vllm.bridge import Bridge
from unspool_workers.engines.vllm.bridged_row import BridgedRow, Place
from unspool_workers.engines.vllm.reports import FOLDER_VARIABLE, BridgeRequest, ReportFolder
from unspool_workers.logits.chain import ProcessorChain
from unspool_workers.params import SamplingParams
from unspool_workers.runtime.errors import SetupError

pytestmark = pytest.mark.model

END, WIDTH = 2, 400


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    reports = ReportFolder(tmp_path_factory.mktemp("reports"))
    reports.put_settings(config_for(), [Obedient])
    return reports


@pytest.fixture(scope="module")
def bridge(reports):
    return Bridge(reports, torch.device("cpu"))


@pytest.fixture
def new_row(reports):
    def new_row(has_native_penalties=False, **settings):
        params = SamplingParams(stop_token_ids=[END], **settings)
        folder_name = folders.enter_context(reports.request_folder())
        row = BridgedRow(BridgeRequest(folder_name, params, 2, has_native_penalties))
        row.extend([7, 8])
        return row

    with ExitStack() as folders:
        yield new_row


def test_each_row_keeps_its_state_as_rows_come_go_and_change_places(bridge, new_row):
    rng = random.Random(0)
    rows = [new_row(extra_args={"count_from": 10 * number}) for number in range(8)]
    for _ in range(200):
        batch = rng.sample([*rows, None, None], rng.randint(1, 10))
        logits = torch.zeros(len(batch), WIDTH)
        bridge.apply(logits, {row: Place(place) for place, row in enumerate(batch) if row})
        for row, scores in zip(batch, logits, strict=True):
            expected = [10 * rows.index(row) + len(row.output_ids)] if row else []
            assert scores.nonzero()[:, 0].tolist() == expected
            if row:
                row.extend(expected)


def test_a_failed_row_is_made_to_end_and_its_cause_is_left_for_that_token(bridge, reports, new_row):
    bad, good = new_row(extra_args={"raise_at": 0}), new_row(extra_args={"count_from": 9})
    for position in range(2):
        logits = torch.zeros(2, WIDTH)
        bridge.apply(logits, {bad: Place(0), good: Place(1)})
        assert logits[0].isfinite().nonzero().tolist() == [[END]]
        assert logits[1].argmax() == 9
        assert "as ordered" in reports.take(bad.request.folder_name, position).message
        assert reports.take(good.request.folder_name, position) is None
        bad.extend([END])


def test_a_bias_that_vllm_applied_is_not_applied_again(bridge, new_row):
    rows = [new_row(is_native, logit_bias={5: 3}, temperature=2) for is_native in (True, False)]
    logits = torch.zeros(2, WIDTH)
    bridge.apply(logits, {row: Place(place) for place, row in enumerate(rows)})
    assert logits[:, 5].tolist() == [0, 1.5]


def test_a_row_whose_request_has_ended_leaves_nothing_behind(bridge, reports):
    before = set(reports.folder.iterdir())
    with reports.request_folder() as folder_name:
        row = BridgedRow(BridgeRequest(folder_name, SamplingParams(), 0, False))
    bridge.apply(torch.full((1, WIDTH), -math.inf), {row: Place(0)})
    assert row.failure and set(reports.folder.iterdir()) == before


def test_a_processor_that_cannot_be_made_is_reported_to_the_generator(tmp_path, monkeypatch):
    reports = ReportFolder(tmp_path)
    reports.put_settings(config_for(), [Nosy])
    reports.raise_setup_error()
    monkeypatch.setenv(FOLDER_VARIABLE, str(tmp_path))
    assert Bridge.connect(torch.device("cpu")) is None and reports.sockets() == []
    with pytest.raises(SetupError, match=r"Nosy` failed to start.*`vllm_config.cache_config`"):
        reports.raise_setup_error()


def test_if_memory_runs_out_the_newest_rows_fail_and_the_others_go_on(bridge, new_row, monkeypatch):
    def only_two_fit(chain, scores):
        if len(scores) > 2:
            raise torch.OutOfMemoryError
        return apply(chain, scores)

    apply = ProcessorChain.apply
    monkeypatch.setattr(ProcessorChain, "apply", only_two_fit)
    rows = [new_row(extra_args={"count_from": 9}) for _ in range(3)]
    rows[0].extend([9])
    rows[2].extend([9, 10])
    logits = torch.zeros(3, WIDTH)
    bridge.apply(logits, {row: Place(place) for place, row in enumerate(rows)})
    assert logits.argmax(1).tolist() == [10, END, 11] and "no memory" in rows[1].failure.message
