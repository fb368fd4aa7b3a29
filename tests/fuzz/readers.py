"""Coverage-guided fuzzing of our readers: `python -m tests.fuzz.readers READER [OPTIONS]`.

The options are libFuzzer's. An input that breaks a reader is saved in .tools/fuzz; give that file
in place of the options to repeat it.
"""

import io
import json
import sys
from contextlib import closing, suppress

import atheris

with atheris.instrument_imports(include=["unspool", "unspool_schemas", "unspool_workers"]):
    from tests.support.byte_grammars import compiled
    from tests.support.jobs import encode_job
    from unspool import InvalidJob, Job
    from unspool.parsing import Parser
    from unspool.parsing.formats import markup_of
    from unspool.parsing.reasoning_formats import REASONING_FORMATS
    from unspool.parsing.tool_formats import TOOL_FORMATS
    from unspool_schemas import openai, openai_parts
    from unspool_schemas.identity import request_digest
    from unspool_schemas.job import decode_job
    from unspool_workers.batch.input_file import InputFile
    from unspool_workers.batch.lines import BatchError
    from unspool_workers.grammars import keywords
    from unspool_workers.grammars.matcher import Matcher
    from unspool_workers.params import Constraint
    from unspool_workers.runtime.errors import Unenforceable

import jsonschema
import numpy as np

from tests.support.batch_files import request_line
from tests.support.corpus import parse
from tests.support.servers import ROOT

TYPES = ["string", "integer", "number", "boolean", "null", "array", "object"]
REQUEST_WORDS = [
    *Job.__struct_fields__, *openai._HARMLESS_VALUES, *openai._OTHER_NAMES, *openai._NEWER_NAMES,
    *openai._Thinking.__struct_fields__, *openai_parts._REASONING_COPIES,
    "role", "content", "type", "text", "function", "name", "parameters", "inputSchema", "arguments",
    "tool_calls", "user", "assistant", "tool", "json_schema", "json_object", "schema", "json",
    "choice", "allowed_tools", "mode", "auto", "required", "refusal", "strict", "enabled", "effort",
    "budget_tokens", "guided_json", "properties",
]  # fmt: skip
PATTERN_PIECES = [*"ab.|*+?^$()", "(?=", "(?!", "(?:", "[^a]", r"\d", r"\.", "{1,2}", ".*"]
SCALARS = [None, True, False, 0, 1, -1, 2, 0.5, 1e308, 2**64, "", "a", "\ud800", "\n"]


def any_json(source, words, depth=4):
    kind, size = source.ConsumeIntInRange(0, 3 if depth else 1), source.ConsumeIntInRange(0, 3)
    if kind < 2:
        return source.PickValueInList(words if kind else SCALARS)
    values = [any_json(source, words, depth - 1) for _ in range(size)]
    return values if kind == 2 else {source.PickValueInList(words): value for value in values}


def pieces(source, choices, at_most):
    return [source.PickValueInList(choices) for _ in range(source.ConsumeIntInRange(0, at_most))]


def jobs(source):
    """A request is refused in one line, or makes a job that can be stored and read again."""
    message = {"role": source.PickValueInList(["user", "assistant"]), "content": "Hi"}
    body = {"model": "m", "messages": [message]}
    for target in pieces(source, [body, body, message], 4):
        target[source.PickValueInList(REQUEST_WORDS)] = any_json(source, REQUEST_WORDS)
    try:
        job = Job.from_openai(body)
    except InvalidJob as error:
        assert str(error).isprintable(), error
    else:
        assert request_digest(decode_job(encode_job(job))) == request_digest(job)


def any_schema(source, depth=3):
    pick, schema = source.PickValueInList, {}
    values = {
        "type": lambda: pick(TYPES),
        "enum": lambda: pieces(source, ["a", "b", 1, None], 3),
        "const": lambda: pick(["a", 1, [], {}]),
        "pattern": lambda: "".join(pieces(source, PATTERN_PIECES, 8)),
        "format": lambda: pick(["path", "base64", "uuid4", "date"]),
        "required": lambda: list(set(pieces(source, ["a", "b"], 2))),
        "uniqueItems": source.ConsumeBool,
        "$ref": lambda: pick(["#", "#/properties/v", "#/nowhere"]),
        "discriminator": lambda: {"propertyName": "a"},
    }
    for name in ("minimum", "maximum", "minLength", "maxLength", "minItems", "maxItems"):
        values[name] = lambda: pick([0, 1, 2])
    if depth:

        def inner():
            return any_schema(source, depth - 1)

        for name in ("items", "not", "additionalProperties", "propertyNames"):
            values[name] = inner
        for name in (*keywords.CHOICES, "prefixItems"):
            values[name] = lambda: [inner() for _ in range(source.ConsumeIntInRange(1, 2))]
        for name in ("properties", "patternProperties"):
            values[name] = lambda: {key: inner() for key in pieces(source, ["a", "b"], 2)}
    for name in pieces(source, list(values), 4):
        is_malformed = source.ConsumeIntInRange(0, 30) == 30
        schema[name] = any_json(source, ["a", *TYPES], 1) if is_malformed else values[name]()
    return schema


def schemas(source):
    """A schema is refused with a reason, or whatever its grammar allows fits it."""
    calls = source.PickValueInList(["hermes", "hermes", "glm47", "pythonic", "gemma4"])
    schema = {"type": "object", "properties": {"v": any_schema(source)}, "required": ["v"]}
    function = {"name": "f", "parameters": schema, "strict": source.ConsumeBool()}
    tools, written = [{"type": "function", "function": function}], []
    try:
        Job.from_openai({"model": "m", "messages": [{"role": "assistant"}], "tools": tools})
        constraint = Constraint(tools=tools, forces_a_call=True, allows_many_calls=False)
        matcher = Matcher(compiled(constraint, calls))
        while not matcher._state.is_accepting():
            allowed = np.flatnonzero(np.unpackbits(matcher.mask(), bitorder="little")[:128])
            if len(written) > 150 or not len(allowed):
                return
            liked = [byte for byte in b'"}],)<ab1.' if byte in allowed and source.ConsumeBool()]
            written.append(int(source.PickValueInList(liked or list(allowed))))
            matcher.consume(written[-1:])
    except (InvalidJob, Unenforceable):
        return
    text, validator = bytes(written).decode(), jsonschema.Draft202012Validator
    found = parse(Parser(None, calls, tools), [text]).tool_calls
    is_checkable = function["strict"] and "#" not in json.dumps(schema) and text.isprintable()
    if is_checkable and validator(validator.META_SCHEMA).is_valid(schema):
        assert found and found[0].complete, (schema, text)
        with suppress(ValueError):  # a pattern that Python cannot read
            assert validator(schema).is_valid(json.loads(found[0].arguments)), (schema, text)


def outputs(source):
    """Parsing never raises, and gives the same result however the text is cut."""
    reasoning = source.PickValueInList([None, *REASONING_FORMATS])
    calls = source.PickValueInList(list(TOOL_FORMATS))
    if hasattr(TOOL_FORMATS[calls], "reasoning_format") or (
        reasoning and REASONING_FORMATS[reasoning].messages
    ):
        reasoning = None  # a format of messages goes only with its own
    markup = markup_of(reasoning, calls).replace("{name}", "f").replace("{key}", "a").split(" ")
    words = [*markup, *"{}[](),:=\"'\\ \n<>1af", '{"name": "f", "arguments": ', '"a": ', "[f(", "é"]
    text = pieces(source, words, 30)
    kinds = {"a": {"type": source.PickValueInList(TYPES)}}
    tools = [{"function": {"name": "f", "parameters": {"properties": kinds}}}]
    whole, by_pieces, by_letters = (
        parse(Parser(reasoning, calls, tools, call_id_seed="s"), chunks)
        for chunks in (["".join(text)], text, list("".join(text)))
    )
    assert whole == by_pieces == by_letters, (reasoning, calls, text)
    for call in whole.tool_calls:
        assert not call.complete or isinstance(json.loads(call.arguments), dict)


def batch_lines(source):
    """A file is refused by name, or each of its lines is a job or a stated problem."""
    data = bytearray((request_line("a", "é") + request_line("b", "Hi", n=2)).encode())
    if source.ConsumeBool():
        data = bytearray(data.decode().encode(source.PickValueInList(["utf-16", "utf-8-sig"])))
    for _ in range(source.ConsumeIntInRange(0, 4)):
        start = source.ConsumeIntInRange(0, len(data))
        new = json.dumps(any_json(source, REQUEST_WORDS)).encode()
        new = source.PickValueInList([new, source.ConsumeBytes(2), b"\r", b"\\ud800", b""])
        data[start : start + source.ConsumeIntInRange(0, 24)] = new
    with closing(InputFile()) as requests, suppress(BatchError):
        requests.load(io.BufferedReader(io.BytesIO(data)))
        for line in requests.without_rows():
            with suppress(InvalidJob):
                encode_job(requests.request_of(line).request.job)
            assert requests.mark_done(line.row_id)


if __name__ == "__main__":
    reader = {each.__name__: each for each in (jobs, schemas, outputs, batch_lines)}[sys.argv[1]]
    (findings := ROOT / ".tools/fuzz").mkdir(parents=True, exist_ok=True)
    options = [f"-artifact_prefix={findings}/", "-timeout=20", "-len_control=0", "-max_len=512"]
    atheris.Setup(
        [sys.argv[0], *options, *sys.argv[2:]],
        lambda data: reader(atheris.FuzzedDataProvider(data)),
    )
    atheris.Fuzz()
