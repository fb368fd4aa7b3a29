"""Logprobs from a real model, through the whole pipeline."""

import pytest

from tests.support.fleet import SHORT, watch
from tests.support.servers import SMALL_MODEL, wait_until
from tests.support.small_model import forward_logprobs, small_model, torch_pipeline
from unspool import Job

pytestmark = pytest.mark.model


async def test_they_agree_with_a_forward_pass_across_a_kill(processes, server, client):
    options = ("--engine", "torch", "--served-model-name", "small", "--lease", 4 * SHORT)
    first = processes.start("generator", SMALL_MODEL, *options, OMP_NUM_THREADS="1")
    processes.start("parser")
    prompt, asked = "The café's sign said 潮 🌊, and", {"logprobs": 2, "prompt_logprobs": 1}
    job = Job(
        model="small", prompt=prompt, max_tokens=40, ignore_eos=True, return_token_ids=True, **asked
    )
    watcher = await watch(client, job)
    await wait_until(lambda: watcher.text, 120)
    first.kill()
    async with torch_pipeline(server.url):
        result = await client.result(watcher.job_id)

    ids, entries = (
        result.prompt_token_ids + result.token_ids,
        result.prompt_logprobs + result.logprobs,
    )
    assert (result.attempts, len(result.logprobs)) == (2, 40)
    assert result.prompt_token_ids == small_model().tokenizer.encode(prompt)
    assert [entry.id for entry in entries] == ids
    expected = [row[each].item() for row, each in zip(forward_logprobs(ids), ids[1:], strict=False)]
    assert [entry.logprob for entry in entries[1:]] == pytest.approx(expected, abs=1e-3)
    spelled = [bytes(entry.bytes or entry.token.encode()) for entry in result.prompt_logprobs]
    assert b"".join(spelled) == prompt.encode()
