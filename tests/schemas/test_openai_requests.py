"""`Job.from_openai` takes requests as real clients send them."""

import copy
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import openai
import pydantic
import pytest
from openai.types.chat.completion_create_params import CompletionCreateParamsStreaming

from tests.support.jobs import encode_job
from unspool import InvalidJob, Job
from unspool_schemas.openai import _HARMLESS_VALUES, _IGNORED

QUESTION = {"role": "user", "content": "High tide?"}
BASE = {"model": "m", "messages": [QUESTION]}
TIDE, MOON = ({"type": "function", "function": {"name": name}} for name in ("tide", "moon"))
CALL = {"id": "a", "type": "function", "function": {"name": "Tide", "arguments": '{"port":"Cork"}'}}
REPLY = {"role": "assistant", "reasoning": "Look.", "tool_calls": [CALL]}


class Tide(pydantic.BaseModel):
    port: str


class Recorder(BaseHTTPRequestHandler):
    """Keeps each request's body, and answers with REPLY."""

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self.server.bodies.append(body)
        message = REPLY | {"reasoning_content": "Look."}
        choice = {"index": 0, "finish_reason": "tool_calls", "message": message}
        kind = "chat.completion"
        if body.get("stream"):
            choice["delta"] = choice.pop("message") | {"tool_calls": [CALL | {"index": 0}]}
            kind += ".chunk"
        data = json.dumps({"id": "1", "object": kind, "created": 1, "choices": [choice]})
        self.send_response(200)
        self.send_header("content-type", "application/json")
        self.end_headers()
        self.wfile.write((f"data: {data}\n\n" if body.get("stream") else data).encode())

    def log_message(self, *arguments):
        pass


@pytest.fixture(scope="module")
def sdk():
    with HTTPServer(("127.0.0.1", 0), Recorder) as server:
        server.bodies = []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        with openai.OpenAI(
            base_url=f"http://127.0.0.1:{server.server_port}",
            api_key="none",
            http_client=openai.DefaultHttpxClient(trust_env=False),
        ) as client:
            yield client.chat.completions, server.bodies
        server.shutdown()


def streamed(completions, **request):
    with completions.stream(**request) as stream:
        return stream.get_final_completion()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "ask", [lambda c, **r: c.create(**r), lambda c, **r: c.parse(**r), streamed]
)
def test_the_openai_packages_replies_can_join_the_history(sdk, ask):
    completions, bodies = sdk
    tools = [openai.pydantic_function_tool(Tide)]
    reply = ask(completions, **BASE, tools=tools, temperature=None).choices[0].message
    answer = {"role": "tool", "tool_call_id": "a", "content": "Noon"}
    ask(completions, model="m", messages=[QUESTION, reply, answer], tools=tools)

    assert Job.from_openai(bodies[-2]) == Job(**BASE, tools=tools)
    assert Job.from_openai(bodies[-1]).messages == [QUESTION, REPLY, answer]
    for echo in (reply, reply.model_dump(warnings=False), reply.to_dict(warnings=False)):
        assert Job.from_openai({"model": "m", "messages": [echo]}).messages == [REPLY]
    with pytest.raises(InvalidJob, match=r"from_openai.*messages\[0\]"):
        encode_job(Job(model="m", messages=[reply]))


def test_the_response_format_that_parse_sends_becomes_the_answers_form(sdk):
    completions, bodies = sdk
    completions.parse(**BASE, response_format=Tide, extra_body={"top_k": 5})
    job = Job.from_openai(bodies[-1])
    assert (list(job.answer_form["json"]["properties"]), job.top_k) == (["port"], 5)


def test_every_field_that_the_openai_package_knows_is_accounted_for():
    translated = {"max_completion_tokens", "reasoning_effort", "top_logprobs"}
    ruled = {*Job.__struct_fields__, *_IGNORED, *_HARMLESS_VALUES, *translated}
    assert set(CompletionCreateParamsStreaming.__annotations__) - ruled == set()


def allowed(mode, *tools):
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": list(tools)}}


def turn(**fields):
    return {"messages": [{"role": "assistant", **fields}]}


TEXT = {"type": "text", "text": "No."}
OWN_JSON = {"properties": {"index": {"default": None}, "parsed": {"const": None}}}
WITH_OWN_JSON = {"tools": [{**TIDE, "function": {"name": "tide", "parameters": OWN_JSON}}]}


@pytest.mark.parametrize(
    ("sent", "meant"),
    [
        (dict.fromkeys({*Job.__struct_fields__, "later"} - set(BASE)), {}),
        ({"stream": True, "stream_options": {"include_usage": True}, "user": "u"}, {}),
        ({"n": 1, "logprobs": False, "modalities": ["text"], "tools": [], "stop": []}, {}),
        ({"max_tokens": 9, "max_completion_tokens": 5}, {"max_tokens": 5}),
        ({"max_completion_tokens": 5.0, "seed": 1.0}, {"max_tokens": 5, "seed": 1}),
        ({"top_p": 0, "top_k": 40}, {"top_k": 1}),
        ({"logit_bias": {"50": -100}}, {"logit_bias": {50: -100}}),
        ({"vllm_xargs": {"a": [1]}}, {"extra_args": {"a": [1]}}),
        ({"messages": [{"role": "developer", "content": [TEXT]}]}, None),
        ({"thinking_token_budget": -1, "id": "a", "lane": "batch", "timeout": 5}, None),
        ({"response_format": {"type": "text"}}, None),
        ({"response_format": {"type": "json_object"}}, None),
        ({"tools": [TIDE], "tool_choice": "none", "parallel_tool_calls": False}, None),
        ({"tools": [TIDE], "tool_choice": "required"}, None),
        ({"tools": [TIDE], "tool_choice": TIDE}, None),
        (WITH_OWN_JSON, None),
        ({"tools": [{"function": {"name": "tide", "strict": None}}]}, {"tools": [TIDE]}),
        (
            {"tools": [TIDE, MOON], "tool_choice": allowed("required", MOON)},
            {"tools": [MOON], "tool_choice": "required"},
        ),
        (turn(content=None, tool_calls=[]), turn()),
        (turn(reasoning_content="a"), turn(reasoning="a")),
        (turn(reasoning="a", reasoning_content="b"), turn(reasoning="a")),
        (turn(content=None, refusal="No."), turn(content="No.")),
        (turn(content=[{"type": "refusal", "refusal": "No."}]), turn(content=[TEXT])),
        (turn(content=[TEXT | {"prompt_cache_breakpoint": {}}]), turn(content=[TEXT])),
        (turn(tool_calls=[{"function": {"name": "a", "arguments": '{"broken'}}]), None),
        (turn(tool_calls=[{"function": {"name": "a", "arguments": {"index": None}}}]), None),
        (
            turn(content="So") | {"continue_final_message": True, "add_generation_prompt": False},
            turn(content="So") | {"continue_final_message": True},
        ),
        (
            {"reasoning_effort": "none"},
            {"chat_template_kwargs": {"reasoning_effort": "none", "enable_thinking": False}},
        ),
        (
            {"reasoning_effort": "low", "chat_template_kwargs": {"enable_thinking": False}},
            {"chat_template_kwargs": {"reasoning_effort": "low", "enable_thinking": False}},
        ),
        ({"guided_json": '{"type": "null"}'}, {"structured_outputs": {"json": {"type": "null"}}}),
        ({"guided_regex": "a+"}, {"structured_outputs": {"regex": "a+"}}),
        ({"guided_choice": ["a"]}, {"structured_outputs": {"choice": ["a"]}}),
        (
            {"structured_outputs": {"json_object": True, "grammar": None}},
            {"structured_outputs": {"json": {"type": "object"}}},
        ),
    ],
)
def test_openais_and_vllms_fields_are_kept_or_translated(sent, meant):
    """`meant` is None where the job has exactly what was sent."""
    request = copy.deepcopy(BASE | sent)
    assert Job.from_openai(request) == Job(**BASE | (sent if meant is None else meant))
    assert request == BASE | sent


@pytest.mark.parametrize(
    ("sent", "named"),
    [
        (turn(content=[TEXT, {"type": "image_url", "image_url": {"url": "a"}}]), "image_url"),
        (turn(content=[{"type": "input_audio", "input_audio": {}}]), "input_audio"),
        (turn(content=[{"type": "file", "file": {}}]), "file"),
        (turn(function_call={"name": "a", "arguments": "{}"}), "function_call"),
        ({"messages": [{"role": "function", "name": "a", "content": "b"}]}, "function"),
        ({"logprobs": True, "top_logprobs": 21}, "top_logprobs"),
        ({"top_logprobs": 5}, "top_logprobs"),
        ({"n": 2}, "n"),
        ({"modalities": ["text", "audio"]}, "modalities"),
        ({"functions": [{"name": "a"}]}, "functions"),
        ({"web_search_options": {}}, "web_search_options"),
        ({"tools": [{"type": "custom", "custom": {"name": "a"}}]}, "custom"),
        ({"tools": [TIDE], "tool_choice": {"type": "custom", "custom": {}}}, "custom"),
        ({"tools": [TIDE], "tool_choice": allowed("auto", MOON)}, "moon"),
        ({"tools": [TIDE], "tool_choice": allowed("often")}, "tool_choice.allowed_tools"),
        ({"guided_grammar": "root ::= 'a'"}, "guided_grammar"),
        ({"guided_regex": "a", "guided_choice": ["a"]}, "guided_choice"),
        ({"guided_json": "{"}, "structured_outputs.json"),
        ({"structured_outputs": {"grammar": "a"}}, "grammar"),
        ({"structured_outputs": {"structural_tag": "a"}}, "structural_tag"),
        ({"add_generation_prompt": False}, "add_generation_prompt"),
        ({"reasoning_effort": 3}, "$.reasoning_effort"),
        ({"max_tokens": 5.5}, "$.max_tokens"),
        ({"temprature": 1}, "temprature"),
        ({"model": None}, "model"),
    ],
)
def test_what_could_change_the_answer_is_refused_by_name(sent, named):
    with pytest.raises(InvalidJob, match=re.escape(f"`{named}`")):
        Job.from_openai(BASE | sent)


def test_any_value_in_any_field_gives_a_job_or_a_printable_refusal():
    odd = [True, -1, 1e308, 10**5000, "", "\ud800", [], [None], [[{}]], {}, {"\ud800": 1}]
    odd += [{"type": []}, [{"content": [{"type": {}}]}], {"json": "\ud800"}, allowed("auto", 1)]
    names = [*Job.__struct_fields__, *_HARMLESS_VALUES, "guided_json", "reasoning_effort", "\ud800"]
    for name in names:
        for value in odd:
            try:
                outcome = encode_job(Job.from_openai(BASE | {name: value}))
            except InvalidJob as error:
                outcome = str(error).encode()
            assert 0 < len(outcome) < 500


@pytest.mark.parametrize("body", [None, [], "{}"])
def test_a_request_must_be_an_object(body):
    with pytest.raises(InvalidJob, match="JSON object"):
        Job.from_openai(body)


def test_no_field_of_a_job_is_also_ignored_or_unsupported():
    assert set(Job.__struct_fields__) & {*_HARMLESS_VALUES, *_IGNORED} == set()


def test_a_request_with_allowed_tools_is_validated_once(validations):
    job = Job.from_openai(BASE | {"tools": [TIDE, MOON], "tool_choice": allowed("auto", MOON)})
    assert (job.tools, validations.call_count) == ([MOON], 1)
