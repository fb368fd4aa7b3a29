"""Completions, and logprobs in chat, on the echo engine."""

import json

import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from tests.support.gateway import ask, job_ids
from tests.support.pictures import noise, user
from unspool_schemas.limits import MAX_VALUES
from unspool_workers.dialects.openai_completions.requests import read_request

PATH, CHAT = "/v1/completions", "/v1/chat/completions"


async def post(http, path=PATH, **body):
    response = await http.post(path, json={"model": "echo"} | body)
    assert response.status_code == 200, response.text
    return response.json()


async def chunks_of(http, path=PATH, **body):
    response = await http.post(path, json={"model": "echo", "stream": True} | body)
    *messages, done = response.text.removesuffix("\n\n").split("\n\n")
    assert done == "data: [DONE]"
    return [json.loads(message.removeprefix("data: ")) for message in messages]


async def test_the_openai_package_gets_sixteen_tokens_untouched(echo, openai, http):
    text = " <think>a</think> and more"
    reply = await openai.completions.create(model="echo", prompt=text)
    assert (reply.choices[0].text, reply.choices[0].finish_reason) == (text[:16], "length")
    Completion.model_validate(await post(http, prompt=text, logprobs=1))
    stream = await openai.completions.create(model="echo", prompt=text, max_tokens=99, stream=True)
    assert "".join([chunk.choices[0].text async for chunk in stream]) == text


async def test_choices_go_prompt_by_prompt_and_each_prompt_counts_once(echo, http):
    reply = await post(http, prompt=["ab", [99, 100, 101]], n=2, seed=5)
    assert [(c["index"], c["text"]) for c in reply["choices"]] == [
        *enumerate(["ab"] * 2 + ["cde"] * 2)
    ]
    assert (reply["usage"]["prompt_tokens"], reply["usage"]["completion_tokens"]) == (5, 10)


@pytest.mark.parametrize("prompt", ["aé", [*"aé".encode()]], ids=["text", "ids"])
@pytest.mark.parametrize("max_tokens", [0, 1])
async def test_an_echo_lists_the_prompt_first(echo, http, prompt, max_tokens):
    body = {"prompt": prompt, "echo": True, "max_tokens": max_tokens}
    assert (await post(http, **body))["choices"][0]["text"] == "aé" + "a" * max_tokens
    (choice,) = (await post(http, **body, logprobs=0))["choices"]
    count = 3 + max_tokens
    assert choice["logprobs"] == {
        "tokens": ["a", "\ufffd", "\ufffd", "a"][:count],
        "token_logprobs": [None, 0, 0, 0][:count],
        "top_logprobs": [None, {"\ufffd": 0}, {"\ufffd": 0}, {"a": 0}][:count],
        "text_offset": [0, 1, 1, 2][:count],
    }
    assert "prompt_logprobs" not in choice


@pytest.mark.parametrize("echoes", [False, True])
async def test_a_stream_adds_up_to_the_whole_reply(echo, http, echoes):
    body = {"prompt": ["tide 🌊 turns|x", "é" * 9], "max_tokens": 99, "stop": "|", "echo": echoes}
    body |= {"logprobs": 1, "return_token_ids": True, "return_tokens_as_token_ids": True}
    whole, chunks = await post(http, **body), await chunks_of(http, **body)
    assert whole["choices"][0]["logprobs"]["tokens"][0] == "token_id:116"
    assert whole["choices"][0]["stop_reason"] == "|"
    for choice in whole["choices"]:
        own = [c["choices"][0] for c in chunks if c["choices"][0]["index"] == choice["index"]]
        assert "".join(piece["text"] for piece in own) == choice["text"]
        assert [i for piece in own for i in piece.get("token_ids", ())] == choice["token_ids"]
        assert own[0]["prompt_token_ids"] == choice["prompt_token_ids"]
        assert own[-1].get("stop_reason") == choice.get("stop_reason")
        for name, values in choice["logprobs"].items():
            assert [v for p in own if p["logprobs"] for v in p["logprobs"][name]] == values


async def test_prompt_logprobs_are_keyed_by_token_id(echo, http):
    expected = [None, {"98": {"logprob": 0, "rank": 1, "decoded_token": "b"}}]
    (choice,) = (await post(http, prompt="ab", prompt_logprobs=1))["choices"]
    assert choice["prompt_logprobs"] == expected
    assert (await post(http, CHAT, **ask("ab", prompt_logprobs=1)))["prompt_logprobs"] == expected


async def test_chat_has_logprobs_and_ids_for_every_token_beside_its_text(echo, http):
    text = "Hm</think>é!"
    body = ask(
        text, logprobs=True, top_logprobs=1, return_token_ids=True, reasoning_parser="deepseek_r1"
    )
    whole, chunks = await post(http, CHAT, **body), await chunks_of(http, CHAT, **body)
    entries = ChatCompletion.model_validate(whole).choices[0].logprobs.content
    assert bytes(byte for entry in entries for byte in entry.bytes) == text.encode()
    assert whole["prompt_token_ids"] == chunks[0]["prompt_token_ids"] == [*text.encode()]
    pieces = [ChatCompletionChunk.model_validate(chunk).choices[0] for chunk in chunks]
    assert [entry for p in pieces if p.logprobs for entry in p.logprobs.content] == entries
    assert [i for p in pieces[1:] for i in getattr(p, "token_ids", ())] == [*text.encode()]
    assert (
        next(p for p in pieces if "!" in (p.delta.content or "")).logprobs.content[-1].token == "!"
    )


@pytest.mark.parametrize(("path", "body"), [(PATH, {"prompt": "a" * 12}), (CHAT, ask("a" * 12))])
async def test_usage_can_come_with_every_chunk(echo, http, path, body):
    options = {"include_usage": True, "continuous_usage_stats": True}
    chunks, written = await chunks_of(http, path, **body, stream_options=options), 0
    for chunk in chunks:
        for choice in chunk["choices"]:
            written += len(choice.get("text") or choice.get("delta", {}).get("content", ""))
        assert (chunk["usage"]["prompt_tokens"], chunk["usage"]["completion_tokens"]) == (
            12,
            written,
        )
    assert written == 12 and "token_ids" not in json.dumps(chunks)


@pytest.mark.parametrize(
    ("path", "fields", "named"),
    [
        (PATH, {"prompt": ""}, "prompt"),
        (PATH, {"prompt": []}, "prompt"),
        (PATH, {"prompt": ["a", []]}, "prompt"),
        (PATH, {"prompt": ["a", 1]}, "prompt"),
        (PATH, {"prompt": [[1], [-1]]}, "prompt[1][0]"),
        (PATH, {"prompt": ["a"] * 1025, "n": 2}, "prompt"),
        (PATH, {"suffix": "b"}, "suffix"),
        (PATH, {"best_of": 2}, "best_of"),
        (PATH, {"logprobs": 21}, "logprobs"),
        (PATH, {"max_tokens": 0}, "max_tokens"),
        (PATH, ask("a"), "messages"),
        (CHAT, {}, "prompt"),
        (CHAT, {"prompt": None, "messages": [user(noise(0))]}, None),
    ],
)
async def test_a_bad_request_names_its_field(echo, http, server, path, fields, named):
    response = await http.post(path, json={"model": "echo", "prompt": "a"} | fields)
    assert (response.status_code, response.json()["error"]["param"]) == (400, named)
    assert named is None or job_ids(server) == []


@pytest.mark.parametrize(
    ("fields", "tokens"),
    [
        ({"max_new_tokens": 20}, 20),
        ({"max_completion_tokens": 3}, 3),
        ({"max_new_tokens": None}, 16),
        ({"min_new_tokens": 20}, 20),
        ({"min_tokens": 2}, 16),
        ({"max_tokens": None}, 30),
        ({"n_predict": -1}, 30),
        ({"max_new_tokens": 0, "echo": True}, 0),
    ],
)
async def test_the_default_length_gives_way_to_any_that_is_asked_for(echo, http, fields, tokens):
    assert (await post(http, prompt="a" * 30, **fields))["usage"]["completion_tokens"] == tokens


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (PATH, {"prompt": [[1] * 1000] * 48, "echo": True, "logprobs": 20}),
        (PATH, {"prompt": ["é" * 250_001] * 2, "prompt_logprobs": 0, "stream": True}),
        (PATH, {"prompt": "a" * 1000, "prompt_logprobs": 20, "n": 48}),
        (CHAT, ask("a" * 1000, prompt_logprobs=20, n=48)),
        (CHAT, {"messages": [user(noise(0))], "prompt_logprobs": 20, "n": 12}),
    ],
    ids=["ids", "texts", "samples", "chat", "image"],
)
async def test_the_prompt_logprobs_of_all_choices_have_one_limit(echo, http, server, path, body):
    response = await http.post(path, json={"model": "echo"} | body)
    assert (response.status_code, job_ids(server)) == (400, [])
    assert "1,000,000 for all choices" in response.text


def test_the_largest_batch_of_ids_may_be_scored_as_lm_eval_does_it():
    body = {"model": "echo", "prompt": [[1] * 3100] * 64, "echo": True, "logprobs": 1}
    assert read_request(body).choices == 64


@pytest.mark.parametrize(("path", "name"), [(PATH, "prompt"), ("/detokenize", "tokens")])
async def test_too_many_token_ids_get_the_advice_to_split_them(echo, http, path, name):
    response = await http.post(path, json={"model": "echo", name: [1] * (MAX_VALUES + 1)})
    assert response.status_code == 400 and "split a list of ids" in response.text


async def test_too_many_prompts_are_not_blamed_on_n(echo, deployment, http):
    await deployment.configure(max_queued_interactive=3)
    response = await http.post(PATH, json={"model": "echo", "prompt": ["a"] * 4})
    assert "it has 4 choices" in response.text and "fewer prompts" in response.text
