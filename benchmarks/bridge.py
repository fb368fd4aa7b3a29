"""What constraints add to a step, beside vLLM's own: `python -m benchmarks.bridge`.

It needs vLLM 0.32, as in `.venv-vllm`. No model runs. Each side follows the same documents in 256
rows, computes their masks, and applies them to logits of Qwen3's width on the CPU. The vocabulary
is the small model's, filled up with pairs of its own tokens.
"""

import asyncio
import json
import random
import sys
from dataclasses import replace
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from time import perf_counter, thread_time
from types import SimpleNamespace as Fields

import torch
from tokenizers import Tokenizer
from transformers import PreTrainedTokenizerFast
from vllm.config import StructuredOutputsConfig
from vllm.v1.structured_output import StructuredOutputManager
from vllm.v1.structured_output.backend_guidance import GuidanceBackend
from vllm.v1.structured_output.backend_types import StructuredOutputOptions
from vllm.v1.structured_output.backend_xgrammar import XgrammarBackend
from vllm.v1.structured_output.utils import apply_grammar_bitmask

from benchmarks.report import print_ceiling, print_machine, print_table
from benchmarks.samples import NESTED_SCHEMA
from tests.support.small_model import config_for, small_model
from tests.support.vllm_slots import Runner
from unspool_workers.engines.checks import ParamsChecker
from unspool_workers.engines.vllm.bridge import Bridge
from unspool_workers.engines.vllm.preloading import Preloader
from unspool_workers.engines.vllm.reports import ReportFolder
from unspool_workers.params import Constraint, ReplyFormat, SamplingParams

ROWS, VOCABULARY, STEPS = 256, 151_936, 40
TIDE = {"kind": "high", "minute": 310, "note": "Deep enough for the ferry to leave on time."}
DOCUMENT = {"harbour": {"name": "Gull Point North", "berths": 42}, "tides": [TIDE] * 4}


def wide_tokenizer():
    data, rng = json.loads(small_model().tokenizer.backend_tokenizer.to_str()), random.Random(0)
    vocab = data["model"]["vocab"]
    words = [each for each in vocab if each.isalpha() and len(each) < 6]
    while len(vocab) < VOCABULARY:
        vocab.setdefault(rng.choice(words) + rng.choice(words).lstrip("Ġ"), len(vocab))
    backend = Tokenizer.from_str(json.dumps(data))
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|im_end|>")


class Ours:
    def __init__(self, bridge, outputs):
        self.runner = Runner(bridge, ROWS + 1)
        for slot, output in enumerate(outputs):
            self.runner.add(
                slot, SamplingParams(constraint=Constraint(answer={"json": NESTED_SCHEMA})), output
            )
        self._context = self.runner.context_for(dict.fromkeys(range(ROWS), ()))

    def step(self, logits, sampled):
        for slot, token_ids in enumerate(sampled):
            self.runner.append(slot, token_ids)
        began = perf_counter()
        self.runner.end_step()
        self.runner.slots.apply(logits, self._context)
        return perf_counter() - began


class Theirs:
    """vLLM's own manager and grammars. Its scheduler and runner are stand-ins."""

    def __init__(self, backend, tokenizer, outputs):
        config = Fields(
            parallel_config=Fields(distributed_executor_backend="uni"),
            scheduler_config=Fields(max_num_seqs=ROWS),
            model_config=Fields(
                skip_tokenizer_init=True, is_diffusion=False, hf_config=Fields(model_type="")
            ),
            structured_outputs_config=StructuredOutputsConfig(),
            speculative_config=None,
            num_speculative_tokens=0,
        )
        self._manager = StructuredOutputManager(config)
        self._manager.backend = backend(config, tokenizer=tokenizer, vocab_size=VOCABULARY)
        self._requests = {}
        for row, output in enumerate(outputs):
            kind, schema = StructuredOutputOptions.JSON, json.dumps(NESTED_SCHEMA)
            grammar = self._manager.backend.compile_grammar(kind, schema)
            assert grammar.accept_tokens("", output)
            own = Fields(grammar=grammar, reasoning_ended=True)
            self._requests[str(row)] = Fields(structured_output_request=own)

    def step(self, logits, sampled):
        began, ids = perf_counter(), list(self._requests)
        for request, token_ids in zip(self._requests.values(), sampled, strict=True):
            request.structured_output_request.grammar.accept_tokens("", token_ids)
        masks = self._manager.grammar_bitmask(self._requests, ids, {})
        output = Fields(structured_output_request_ids=ids, grammar_bitmask=masks)
        scheduled = Fields(scheduled_spec_decode_tokens={})
        apply_grammar_bitmask(scheduled, output, Fields(req_ids=ids), logits)
        return perf_counter() - began


def milliseconds_a_step(bridge, tokenizer):
    """Each row is at its own place in the document. The sides take turns."""
    ids = tokenizer.encode(json.dumps(DOCUMENT))
    starts = [1 + row % (len(ids) - STEPS - 2) for row in range(ROWS)]
    outputs = [ids[:start] for start in starts]
    sides = {
        "unspool": Ours(bridge, outputs),
        "vLLM, guidance": Theirs(GuidanceBackend, tokenizer, outputs),
        "vLLM, xgrammar": Theirs(XgrammarBackend, tokenizer, outputs),
    }
    logits, times = torch.zeros(ROWS, VOCABULARY), {name: [] for name in sides}
    for step in range(STEPS):
        for name, side in sides.items():
            sampled = [ids[start + step - 1 : start + step] if step else [] for start in starts]
            times[name].append(1000 * side.step(logits.zero_(), sampled))
            for scores, start in zip(logits, starts, strict=True):
                assert scores[ids[start + step]] == 0 and scores[tokenizer.eos_token_id] < 0, name
    return {name: median(each) for name, each in times.items()}


async def first_steps(bridge, reports, config):
    """The CPU that a job's first step takes, with a new 40-tool grammar and with a known one."""
    checker, preloader = ParamsChecker(config, []), Preloader(reports.sockets(), config)
    runner, logits, times = Runner(bridge, 1), torch.zeros(1, VOCABULARY), {}
    trivial, earlier = SamplingParams(constraint=Constraint(answer={"regex": "a"})), []
    for number in range(20):
        tools = [
            {
                "type": "function",
                "function": {"name": f"tool_{number}_{n}", "parameters": NESTED_SCHEMA},
            }
            for n in range(40)
        ]
        params = SamplingParams(
            constraint=Constraint(tools=tools, forces_a_call=True),
            reply_format=ReplyFormat(tool_call_parser="hermes"),
        )
        await preloader.preload(await checker.check(params))
        # The known one is from the round before, so that the CPU's caches have neither.
        for name, its_params in [("warm-up", trivial), ("new", params), *earlier]:
            row, context = runner.add(0, its_params), runner.context_for({0: []})
            began = thread_time()
            runner.slots.apply(logits, context)
            times.setdefault(name, []).append(1000 * (thread_time() - began))
            assert row.failure is None
        earlier = [("known", params)]
    return median(times["new"]), median(times["known"])


def main() -> int:
    print_machine()
    tokenizer = wide_tokenizer()
    config = replace(config_for(tokenizer), max_num_seqs=ROWS)
    with TemporaryDirectory() as folder:
        (reports := ReportFolder(Path(folder))).put_settings(config, [])
        bridge = Bridge(reports, torch.device("cpu"))
        steps = milliseconds_a_step(bridge, tokenizer)
        new, known = asyncio.run(first_steps(bridge, reports, config))
    print_table(f"{ROWS} constrained rows", ["ms a step"], {k: [v] for k, v in steps.items()})
    ours, *theirs = steps.values()
    verdicts = [print_ceiling("A step, against vLLM's quicker back end", ours / min(theirs), 1)]
    what = f"A first step with a new 40-tool grammar ({new:.2f} ms), against a known one"
    return not all([*verdicts, print_ceiling(what, new / known, 1.25)])


if __name__ == "__main__":
    sys.exit(main())
