"""What a conversation costs as it grows, in Redis and in the prefix cache."""

from itertools import pairwise

import pytest

from tests.support.scripted import ScriptedModel, scripted_pipeline
from tests.support.servers import ROOT
from unspool import Job
from unspool_workers.dialects.anthropic_messages.dialect import AnthropicMessages
from unspool_workers.dialects.openai_chat.dialect import OpenAiChat
from unspool_workers.dialects.openai_responses.dialect import OpenAiResponses

FILES = [*sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("pipeline/**/*.py"))]
PROSE_AND_CODE = "".join(path.read_text("utf-8") for path in FILES)
SCHEMA = {"type": "object"}


def as_chat(said):
    messages = [{"role": "system", "content": "Help."}, {"role": "user", "content": "Read."}]
    for number, text in enumerate(said):
        call = {"id": f"c{number}", "function": {"name": "read", "arguments": "{}"}}
        messages += [
            {"role": "assistant", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": call["id"], "content": text},
            {"role": "developer", "content": f"Step {number}."},
        ]
    return {"messages": messages, "tools": [{"name": "read", "parameters": SCHEMA}]}


def as_response(said):
    items = [{"role": "user", "content": "Read."}]
    for number, text in enumerate(said):
        items += [
            {"type": "function_call", "call_id": f"c{number}", "name": "read", "arguments": "{}"},
            {"type": "function_call_output", "call_id": f"c{number}", "output": text},
            {"role": "developer", "content": f"Step {number}."},
        ]
    tools = [{"type": "function", "name": "read", "parameters": SCHEMA}]
    return {"instructions": "Help.", "input": items, "tools": tools}


def as_message(said):
    turns = [("user", "Read.")]
    for number, text in enumerate(said):
        turns += [
            ("assistant", [{"type": "tool_use", "id": f"c{number}", "name": "read", "input": {}}]),
            ("user", [{"type": "tool_result", "tool_use_id": f"c{number}", "content": text}]),
            ("system", f"Step {number}."),
        ]
    system = [f"x-anthropic-billing-header: {len(said)}", "Help."]
    return {
        "system": [{"type": "text", "text": text} for text in system],
        "messages": [{"role": role, "content": content} for role, content in turns],
        "tools": [{"name": "read", "input_schema": SCHEMA}],
        "max_tokens": 100,
    }


DIALECTS = [
    (OpenAiChat(), as_chat),
    (OpenAiResponses(), as_response),
    (AnthropicMessages(), as_message),
]
every_dialect = pytest.mark.parametrize(
    ("dialect", "write"), DIALECTS, ids=lambda d: getattr(d, "path", "")
)


def blobs(server):
    return server.redis.keys("*:blob:*")


@pytest.mark.slow
async def test_a_hundred_turns_of_400_kb_keep_under_8_mb(server, http):
    said = [PROSE_AND_CODE[n * 4000 : (n + 1) * 4000] for n in range(100)]
    assert len(said[-1]) == 4000

    def kept():
        keys = server.redis.scan_iter(count=1000)
        return sum(server.redis.memory_usage(key, samples=0) or 0 for key in keys)

    sent = 0
    async with scripted_pipeline(server.url, ScriptedModel(lambda job: "Next.")) as model:
        for turns in range(1, 101):
            reply = await http.post(
                "/v1/responses", json={"model": "echo"} | as_response(said[:turns])
            )
            sent += len(reply.raise_for_status().request.content)
    print(f"{sent:,} bytes sent, {kept():,} kept")
    assert sent > 20e6 and kept() < 8e6
    assert [m["content"] for m in model.jobs[-1].messages if m["role"] == "tool"] == said


async def test_pieces_go_with_their_last_job_and_are_each_tenants_own(model, client, server):
    def job(turns, tenant):
        said = [PROSE_AND_CODE[:30_000]] * turns
        return Job.from_openai({"model": "echo", "tenant": tenant} | as_chat(said))

    first, second = [await client.submit(job(turns, "a")) for turns in (1, 2)]
    shared = set(blobs(server))
    other = await client.submit(job(1, "b"))
    assert all(b":blob:b:" in key for key in set(blobs(server)) - shared)
    for job_id in (first, second, other):
        await client.result(job_id)

    await client.delete(first)
    again = await client.retry(second)
    assert (await client.result(again)).content == "Read."
    assert model.jobs[-1].messages == job(2, "a").messages
    for job_id in (second, again, other):
        await client.delete(job_id)
    assert blobs(server) == server.redis.keys("*tenant_bytes") == []


async def test_a_job_that_has_lost_a_piece_fails(server, client):
    job = Job.from_openai({"model": "echo"} | as_chat([PROSE_AND_CODE[:30_000]]))
    job_id = await client.submit(job)
    server.redis.delete(min(blobs(server)))
    async with scripted_pipeline(server.url, ScriptedModel()):
        assert (await client.result(job_id)).status == "failed"


TURNS = (
    "{{ tools | tojson }}{% for turn in messages if WHICH %}<|im_start|>{{ turn.role }}\n"
    "{{ turn.content }}{{ turn.tool_calls | tojson if turn.tool_calls }}<|im_end|>\n{% endfor %}"
    "{{ '<|im_start|>assistant\n' if add_generation_prompt }}"
)
SYSTEM_FIRST = "{% for turn in messages if turn.role == 'system' %}{{ turn.content }}{% endfor %}"
TEMPLATES = {
    "its own": None,
    "takes any role": TURNS.replace("WHICH", "true"),
    "moves them to the start": SYSTEM_FIRST + TURNS.replace("WHICH", "turn.role != 'system'"),
    "drops them": TURNS.replace("WHICH", "turn.role != 'system' or turn == messages[0]"),
    "refuses them": "{% for turn in messages[1:] if turn.role == 'system' %}"
    "{{ raise_exception('Too late') }}{% endfor %}" + TURNS.replace("WHICH", "true"),
}


@pytest.mark.model
@every_dialect
@pytest.mark.parametrize("template", TEMPLATES)
def test_a_prompt_grows_only_at_its_end_despite_late_instructions(dialect, write, template):
    from tests.support.small_model import model_with

    model, said = model_with(TEMPLATES[template]), ["One.", "Two.", "Three."]
    jobs = [dialect.read_request({"model": "m"} | write(said[:n])).job for n in range(4)]
    prompts = [model.render(job) for job in jobs]
    for earlier, later in pairwise(prompts):
        assert later.ids[: len(earlier.ids)] == earlier.ids
    assert prompts[-1].text.index("Two.") < prompts[-1].text.index("Step 1.")


@pytest.mark.model
def test_a_late_developer_message_leaves_the_first_instructions_as_they_were():
    from tests.support.small_model import model_with

    roles = ("system", "system", "user", "assistant", "developer", "user")
    messages = [{"role": role, "content": "Words."} for role in roles]
    model = model_with(TEMPLATES["takes any role"])
    earlier, later = (
        model.render(Job.from_openai({"model": "m", "messages": messages[:n]})) for n in (3, 6)
    )
    assert later.ids[: len(earlier.ids)] == earlier.ids
