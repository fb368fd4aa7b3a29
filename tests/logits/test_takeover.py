"""Real generator processes on the real small model, killed in mid-answer."""

import asyncio
import json

import jsonschema
import pytest
from msgspec.structs import replace

from tests.support.json_schemas import SCHEMAS
from tests.support.servers import SMALL_MODEL, wait_until
from tests.support.small_model import short_question, torch_pipeline
from unspool import Content, Reasoning
from unspool.broker.client.jobs import Jobs

pytestmark = pytest.mark.model

BUDGET = 8
THINKING = {
    "reasoning_parser": "deepseek_r1",
    "chat_template_kwargs": {"think": True},
    "thinking_token_budget": BUDGET,
    "max_tokens": 120,
}
UNCONSTRAINED = [
    {"max_tokens": 24},
    {"max_tokens": 24, "temperature": 0.9, "top_p": 0.9, "min_p": 0.02, "seed": 7},
    {"max_tokens": 24, "frequency_penalty": 1, "presence_penalty": 0.5, "repetition_penalty": 1.2},
    {"max_tokens": 30, "min_tokens": 22, "logit_bias": {2: 100}},
]


@pytest.mark.timeout(600)
async def test_jobs_keep_their_form_and_their_text_through_two_kills(
    server, client, processes, deployment
):
    async def start_generator():
        process = processes.start(
            *("generator", SMALL_MODEL, "--engine", "torch", "--device", "cpu"),
            *("--served-model-name", "small", "--max-num-seqs", 64, "--lease", 4),
        )
        await wait_until(lambda: "serves" in process.log.read_text(), timeout=300)
        return process

    async def wait_for(kind, job_id):
        async for _, event in client.events(job_id):
            if isinstance(event, kind):
                return

    def stories():
        return [short_question("Tell a long story about a lighthouse.", **f) for f in UNCONSTRAINED]

    processes.start("parser")
    shaped = [
        short_question(
            "JSON, please.",
            structured_outputs={"json": schema},
            temperature=n % 2,
            seed=n,
            **THINKING,
        )
        for n, schema in enumerate(SCHEMAS)
    ]
    story_ids = [await client.submit(job) for job in stories()]
    shaped_ids = [await client.submit(job) for job in shaped]
    witness = shaped_ids[14]  # whose answer is long

    for kind in (Reasoning, Content):
        generator = await start_generator()
        await wait_for(kind, witness)
        generator.kill()
        records = await Jobs(deployment).records(witness)
        text = "".join(getattr(record, "text", "") for record in records)
        assert ("</think>" in text) == (kind is Content) and not text.endswith("}}}}")
    async with torch_pipeline(server.url, slots=64):  # the last is not killed, so needs no process
        undisturbed_ids = [await client.submit(job) for job in stories()]
        shaped_results, disturbed, undisturbed = [
            await asyncio.gather(*map(client.result, ids))
            for ids in (shaped_ids, story_ids, undisturbed_ids)
        ]

    for result, schema in zip(shaped_results, SCHEMAS, strict=True):
        assert result.finish_reason == "stop", (schema, result.content)
        jsonschema.validate(json.loads(result.content), schema)
        assert result.usage.reasoning_tokens <= BUDGET + 3  # the closer is three tokens
    assert len(SCHEMAS) == 30 and (await client.result(witness)).attempts >= 3

    assert all(result.attempts > 1 for result in disturbed)
    for ours, theirs in zip(disturbed, undisturbed, strict=True):
        assert ours.content == theirs.content
        assert ours.usage == replace(theirs.usage, cached_tokens=ours.usage.cached_tokens)
    assert disturbed[3].usage.completion_tokens == 23
