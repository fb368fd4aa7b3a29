"""The bridge's path for constrained jobs, under a stand-in for vLLM's model runner."""

import json
import random
import threading
from collections import Counter

import jsonschema
import pytest
import torch
from torch.overrides import TorchFunctionMode

from tests.support.json_schemas import SCHEMAS
from tests.support.small_model import config_for
from tests.support.strict_tools import TOOLS
from tests.support.vllm_slots import Runner
from unspool_workers.engines.checks import ParamsChecker
from unspool_workers.engines.vllm.bridge import Bridge
from unspool_workers.engines.vllm.preloading import Preloader, serve_tables
from unspool_workers.engines.vllm.reports import ReportFolder
from unspool_workers.grammars import compiling, matcher
from unspool_workers.logits.constraint_processor import vocabulary_for
from unspool_workers.logits.constraint_state import ConstraintState
from unspool_workers.params import Constraint, ReplyFormat, SamplingParams

pytestmark = pytest.mark.model

END, WIDTH = 2, 49152  # the small model's stop token, and the size of its vocabulary


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    reports = ReportFolder(tmp_path_factory.mktemp("masks"))
    reports.put_settings(config_for(), [])
    return reports


@pytest.fixture(scope="module")
def bridge(reports):
    return Bridge(reports, torch.device("cpu"))


def params_for(answer, **settings):
    return SamplingParams(constraint=Constraint(answer=answer), stop_token_ids=[END], **settings)


def allowed_texts(scores):
    return {config_for().tokenizer.decode([i]) for i in scores.isfinite().nonzero()[:, 0].tolist()}


@pytest.mark.parametrize(
    ("draft_tokens", "has_hook", "dtype"),
    [(0, True, torch.float32), (0, False, torch.float64), (3, True, torch.float32)],
)
def test_random_choices_under_the_masks_fit_their_schemas(bridge, draft_tokens, has_hook, dtype):
    """float64 logits take the path of a GPU. Drafts are sampled, so some are accepted."""
    config, rng, noise = config_for(), random.Random(0), torch.Generator().manual_seed(0)
    words, runner = vocabulary_for(config), Runner(bridge, 9, draft_tokens, has_hook)
    waiting, running, accepted = list(SCHEMAS), {}, 0
    runner.add(8, None)  # a request that does not use the bridge

    def choose(scores):
        return int((scores + torch.rand(len(scores), generator=noise)).argmax())

    def draft_for(slot):
        params, draft = params_for({"json": running[slot]}), []
        for _ in range(rng.randint(0, draft_tokens)):
            mask = ConstraintState(words, params, runner.output(slot) + draft).mask()
            draft.append(8 * int(mask.argmax()) + int(mask.max()).bit_length() - 1)
        return draft if rng.random() < 0.7 else [rng.choice([-1, 500]) for _ in draft]

    while waiting or running:
        for slot in sorted(set(range(8)) - running.keys())[: len(waiting)]:
            running[slot] = waiting.pop()
            runner.add(slot, params_for({"json": running[slot]}))
        slots = rng.sample([*running, 8], rng.randint(1, len(running) + 1))
        drafts = {slot: [] if slot == 8 else draft_for(slot) for slot in slots}
        context = runner.context_for(drafts)
        logits = torch.zeros(len(context.input_ids), config.vocab_size, dtype=dtype)
        logits[:, [END, *words.spell('"'), *words.spell("}"), *words.spell("]")]] = 0.9999
        runner.slots.apply(logits, context)
        rows = iter(logits)
        for slot, draft in drafts.items():
            its_rows = [next(rows) for _ in range(1 + len(draft))]
            if slot == 8:
                assert its_rows[0].isfinite().all()
                continue
            for scores, guess in zip(its_rows, [*draft, -1], strict=True):
                is_accepted = guess >= 0 and scores[guess].isfinite()
                runner.append(slot, [guess if is_accepted else choose(scores)])
                accepted += int(is_accepted)
                if not is_accepted or guess == END:
                    break
            if (output := runner.output(slot))[-1] == END:
                answer = json.loads(words.table.decode_str(output[:-1]))
                jsonschema.validate(answer, running.pop(slot))
        runner.end_step()
    assert bool(accepted) == bool(draft_tokens)


def test_a_job_that_was_taken_over_goes_on_from_its_published_tokens(bridge):
    runner, words = Runner(bridge, 1), vocabulary_for(config_for())
    runner.add(0, params_for({"regex": "tide[0-2]"}), published=words.spell("tide"))
    runner.slots.apply(logits := torch.zeros(1, WIDTH), runner.context_for({0: []}))
    assert allowed_texts(logits[0]) == {"0", "1", "2"}


def test_min_tokens_holds_at_each_draft_position_unless_only_the_end_is_allowed(bridge):
    runner, (one,) = Runner(bridge, 2, 2), vocabulary_for(config_for()).spell("1")
    runner.add(0, params_for({"regex": "1*"}, min_tokens=2))
    runner.add(1, params_for({"regex": "1"}, min_tokens=5))
    context = runner.context_for({0: [one, one], 1: [one]})
    runner.slots.apply(logits := torch.zeros(5, WIDTH), context)
    assert logits[:, END].isfinite().tolist() == [False, False, True, False, True]


def test_a_row_whose_grammar_fails_ends_alone(bridge, reports):
    runner = Runner(bridge, 2)
    with reports.request_folder() as name:
        runner.add(0, params_for({"regex": "1"}), published=[500], folder_name=name)
        runner.add(1, params_for({"regex": "1"}))
        runner.slots.apply(logits := torch.zeros(2, WIDTH), runner.context_for({0: [], 1: []}))
        assert reports.take(name, 1).code == "invalid_request"
    assert [allowed_texts(scores) for scores in logits] == [{"<|im_end|>"}, {"1"}]


class Transfers(TorchFunctionMode):
    """Counts the calls that move data between the host and a device, or wait for one."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_function__(self, function, types, arguments=(), named=None):
        name, named = function.__name__, named or {}
        if name == "to" and not isinstance(arguments[1], torch.dtype):
            self.counts["queued copy" if named.get("non_blocking") else "blocking copy"] += 1
        elif name in ("tolist", "item", "cpu", "__int__", "__bool__", "nonzero", "tensor"):
            self.counts[name] += 1
        return function(*arguments, **named)


@pytest.mark.parametrize("rows", [1, 256])
def test_a_step_has_one_copy_each_way_and_never_reads_its_logits(reports, rows):
    """Logits on the `meta` device have no values, so any read of them would raise."""
    runner = Runner(Bridge(reports, torch.device("meta")), rows)
    jobs = [runner.add(slot, params_for({"regex": "1*"})) for slot in range(rows)]
    context = runner.context_for(dict.fromkeys(range(rows), ()))
    logits = torch.empty(rows, WIDTH, device="meta")
    runner.slots.apply(logits, context)
    for slot in range(rows):
        runner.append(slot, one := vocabulary_for(config_for()).spell("1"))

    with Transfers() as transfers:
        runner.end_step()
        runner.slots.apply(logits, context)

    assert transfers.counts == {"queued copy": 2, "tolist": 1}  # which reads the host's copy
    assert [(job.output_ids, job.failure) for job in jobs] == [(one, None)] * rows


async def test_a_preloaded_grammar_is_compiled_in_no_step_and_written_only_once(
    tmp_path, monkeypatch
):
    def noted(function):
        def note(*arguments, **named):
            calls.append((function.__name__, threading.current_thread()))
            return function(*arguments, **named)

        return note

    # An unpickled tokenizer has a vocabulary of its own, as in another process.
    (reports := ReportFolder(tmp_path)).put_settings(config_for(), [])
    worker_config, _ = reports.settings()
    serve_tables(reports.own_socket(), worker_config)
    params = SamplingParams(
        constraint=Constraint(tools=TOOLS, forces_a_call=True),
        reply_format=ReplyFormat(reasoning_parser="deepseek_r1", tool_call_parser="hermes"),
    )
    keys, calls = await ParamsChecker(config_for(), []).check(params), []
    monkeypatch.setattr(matcher, "LLMatcher", noted(matcher.LLMatcher))
    monkeypatch.setattr(compiling, "reply_grammar", noted(compiling.reply_grammar))

    preloader = Preloader(reports.sockets(), config_for())
    for _ in range(3):
        await preloader.preload(keys)
    words = vocabulary_for(worker_config)
    for text in ("", "</think>", "Hm.</think>"):
        assert ConstraintState(words, params, words.spell(text)).mask().any()

    assert words is not vocabulary_for(config_for())
    assert [name for name, _ in calls] == ["LLMatcher"] * 2
    assert threading.current_thread() not in [thread for _, thread in calls]
