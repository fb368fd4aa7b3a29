"""lm-eval and `vllm bench serve`."""

import asyncio
import json
from itertools import product

import pytest
from transformers import LlamaConfig, LlamaForCausalLM

from tests.support.fleet import logged
from tests.support.gateway import running_gateway
from tests.support.servers import SMALL_MODEL, wait_until
from tests.support.small_model import small_model

pytestmark = [pytest.mark.clients, pytest.mark.timeout(900)]

CAPITALS = {
    "France": "Paris", "Japan": "Tokyo", "Peru": "Lima", "Norway": "Oslo", "Kenya": "Nairobi",
    "Bhutan": "Thimphu", "Malawi": "Lilongwe", "Iceland": "Reykjavík",
}  # fmt: skip
TASKS = {
    "choose": {
        "output_type": "multiple_choice",
        "doc_to_choice": "cities",
        "doc_to_target": "index",
        "metric_list": [{"metric": "acc"}],
    },
    "write": {
        "output_type": "generate_until",
        "doc_to_target": " {{cities[index]}}",
        "generation_kwargs": {"until": [".", ","], "max_gen_toks": 12, "do_sample": False},
        "metric_list": [{"metric": "exact_match"}],
    },
}


def write_tasks(folder):
    cities = list(CAPITALS.values())
    rows = [{"country": c, "cities": cities, "index": i} for i, c in enumerate(CAPITALS)]
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    for name, fields in TASKS.items():
        source = {"data_files": {"test": str(folder / "rows.jsonl")}}
        task = {
            "task": name,
            "dataset_path": "json",
            "dataset_kwargs": source,
            "test_split": "test",
        }
        task |= {"doc_to_text": "The capital of {{country}} is", **fields}
        (folder / f"{name}.yaml").write_text(json.dumps(task))


async def succeeded(process):
    assert await asyncio.to_thread(process.wait) == 0, process.log.read_text()[-4000:]


def samples_in(folder, task):
    (path,) = folder.rglob(f"samples_{task}_*.jsonl")
    return sorted(map(json.loads, path.read_text().splitlines()), key=lambda row: row["doc_id"])


async def test_lm_eval_scores_as_its_own_backend_does_across_a_kill(
    program, processes, server, client, tmp_path
):
    write_tasks(tmp_path)

    def evaluate(backend, arguments):
        tasks = ("--include_path", tmp_path, "--tasks", ",".join(TASKS), "--batch_size", 8)
        model = ("--model", backend, "--model_args", arguments, "--device", "cpu")
        return program(
            ".venv-clients/bin/lm_eval", *tasks, *model, "--log_samples", "--output_path", backend
        )

    await succeeded(evaluate("hf", f"pretrained={SMALL_MODEL},dtype=float32"))
    command = ("generator", SMALL_MODEL, "--engine", "torch", "--lease", 3)
    first = processes.start(*command, OMP_NUM_THREADS="1")
    processes.start("parser")
    await logged(first, "serves")
    async with running_gateway(server.url) as gateway:
        run = evaluate(
            "local-completions", f"model={SMALL_MODEL},base_url={gateway.url}/v1/completions"
        )
        starts = 0
        async with asyncio.timeout(300):
            async for _, _, event in client.watch():
                if (starts := starts + (event.type == "started")) == 20:
                    break
        first.kill()
        processes.start(*command, OMP_NUM_THREADS="1")
        await succeeded(run)
    assert max([(await client.result(job.job_id)).attempts async for job in client.jobs()]) == 2

    theirs, ours = (
        {task: samples_in(tmp_path / backend, task) for task in TASKS}
        for backend in ("hf", "local-completions")
    )
    for (task, metric), row in product([("choose", "acc"), ("write", "exact_match")], range(8)):
        assert ours[task][row][metric] == theirs[task][row][metric]
    assert [r["resps"] for r in ours["write"]] == [r["resps"] for r in theirs["write"]]
    for mine, their in zip(ours["choose"], theirs["choose"], strict=True):
        for (value, is_greedy), expected in zip(
            mine["filtered_resps"], their["filtered_resps"], strict=True
        ):
            assert (float(value), is_greedy) == (
                pytest.approx(float(expected[0]), abs=1e-3),
                expected[1],
            )
    assert 0 < sum(row["exact_match"] for row in ours["write"]) < 8


async def test_vllms_load_test_counts_every_token(program, processes, server, client, tmp_path):
    """Only the number of prompts is not its default. A tiny model keeps the run short."""
    folder = tmp_path / "tiny"
    tokenizer = small_model().tokenizer
    config = LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=32,
        intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
    )
    LlamaForCausalLM(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    generator = processes.start(
        "generator", folder, "--engine", "torch", "--served-model-name", "tiny"
    )
    processes.start("parser")
    await wait_until(lambda: "serves" in generator.log.read_text(), 120)
    async with running_gateway(server.url) as gateway:
        bench = (".venv-vllm/bin/python", "-m", "vllm.entrypoints.cli.main", "bench", "serve")
        saving = ("--save-result", "--result-filename", "r.json")
        await succeeded(program(*bench, "--base-url", gateway.url, "--num-prompts", 50, *saving))
    counted = json.loads((tmp_path / "r.json").read_text())
    usages = [(await client.result(job.job_id)).usage async for job in client.jobs()]
    assert (counted["completed"], counted["total_output_tokens"]) == (50, 50 * 128)
    assert counted["total_input_tokens"] == sum(usage.prompt_tokens for usage in usages[:50])
