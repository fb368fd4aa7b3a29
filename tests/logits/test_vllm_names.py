"""What processors written for vLLM import and read, on made-up logits."""

import pickle
import random
from copy import deepcopy
from functools import partial

import pytest
import torch

from tests.support.vllm_style import Pinned
from unspool_workers.logits import (
    AdapterLogitsProcessor,
    BatchUpdate,
    MoveDirectionality,
    SamplingParams,
    VllmConfig,
    process_dict_updates,
)
from unspool_workers.logits.chain import ProcessorChain, check_params
from unspool_workers.logits.rearranging import rearrange
from unspool_workers.runtime.errors import JobFailure

pytestmark = pytest.mark.model

CPU = torch.device("cpu")
CONFIG = VllmConfig(
    tokenizer=None, vocab_size=12, stop_token_ids=(0,), max_num_seqs=4, model_facts={"model": "m"}
)
SWAP, MOVE = MoveDirectionality.SWAP, MoveDirectionality.UNIDIRECTIONAL


def test_the_config_reads_as_vllms_does_and_can_be_sent_to_its_workers():
    config = pickle.loads(pickle.dumps(CONFIG))
    section = deepcopy(config.model_config)
    assert (section.get_vocab_size(), section.model) == (12, "m")
    assert (config.scheduler_config.max_num_seqs, config.speculative_config) == (4, None)
    assert getattr(config, "lora_config", 7) == getattr(section, "quantization", 7) == 7
    with pytest.raises(AttributeError, match=r"scheduler_config.policy`.*has only: max_num_seqs$"):
        _ = config.scheduler_config.policy


def test_the_params_read_as_vllms_do():
    params = SamplingParams(stop_token_ids=[2, 5])
    assert (params.all_stop_token_ids, params.n, params.ignore_eos) == ({2, 5}, 1, False)


def test_a_processor_that_takes_extra_args_for_a_dict_is_named():
    class Assuming(Pinned):
        @classmethod
        def validate_params(cls, params):
            params.extra_args.get("pin")

    with pytest.raises(JobFailure, match="Assuming raised AttributeError") as failure:
        check_params(SamplingParams(), [Assuming], CONFIG)
    assert failure.value.code == "engine_error"


@pytest.mark.parametrize(
    ("removed", "added", "moved", "after"),
    [
        ([1], [], [], {0: 0}),
        ([0], [], [], {}),
        ([], [(1, None)], [], {0: 0}),
        ([], [(0, None)], [], {}),
        ([], [(1, 9)], [(0, 1, SWAP)], {0: 9, 1: 0}),
        ([], [], [(1, 2, SWAP)], {0: 0}),
        ([], [], [(0, 1, MOVE)], {1: 0}),
        ([], [], [(1, 0, MOVE)], {}),
    ],
)
def test_a_dict_follows_the_batch_and_says_whether_it_changed(removed, added, moved, after):
    entries = {0: 0}  # a state that is false is still a state
    rows = [(row, state, [], []) for row, state in added]
    update = BatchUpdate(3, removed, rows, moved)
    has_changed = process_dict_updates(entries, update, lambda state, *tokens: state)
    assert (entries, has_changed) == (after, after != {0: 0})
    assert process_dict_updates(entries, None, None) is False


def of_output(output_ids, logits, step=1):
    return logits + step * sum(output_ids)


def of_both(prompt_ids, output_ids, logits, step=1):
    return logits.add_(step * sum(prompt_ids + output_ids))


def chain_calling(*functions):
    class Calling(AdapterLogitsProcessor):
        def new_req_logits_processor(self, params):
            return functions[params.seed]

    chain, output = ProcessorChain(CONFIG, CPU, [Calling]), [3]
    added = [(n, SamplingParams(seed=n), (10, 20), output) for n in range(len(functions))]
    chain.update(BatchUpdate(len(added), [], added, []))
    output.append(4)
    return chain


def test_a_function_gets_the_prompt_only_if_it_needs_three_arguments():
    doubled = [partial(each, step=2) for each in (of_output, of_both)]
    chain = chain_calling(of_output, of_both, None, *doubled)
    assert chain.apply(torch.zeros(5, 12))[:, 0].tolist() == [7, 37, 0, 14, 74]


def test_a_function_that_returns_nothing_fails_its_job_alone():
    chain = chain_calling(of_output, lambda output_ids, logits: None)
    assert chain.apply(torch.zeros(2, 12))[0, 0] == 7
    assert list(chain.failures) == [1] and "must return its logits" in str(chain.failures[1])


def test_updates_suit_a_processor_that_has_fixed_slots_and_adds_before_it_removes():
    rng, rows, processor = random.Random(0), [], Pinned(CONFIG, CPU, False)
    for _ in range(300):
        wanted = rng.sample(range(1, 8), rng.randint(0, CONFIG.max_num_seqs))
        processor.update_state(
            rearrange(rows, wanted, lambda pin: (SamplingParams(extra_args={"pin": pin}), [], []))
        )
        assert sorted(rows) == sorted(wanted)
        assert processor.pins == rows + [None] * (CONFIG.max_num_seqs - len(rows))
