"""Compiles a constraint into a grammar, or raises an error that says which part is at fault.

The whole constraint is tried first. If that fails, its schemas are compiled one at a time. A
failure in the answer's schema or in a `strict` tool is an error, which we locate by compiling one
property at a time. Any other tool's schema is loosened until it compiles.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from copy import deepcopy
from typing import Any

from llguidance import LLTokenizer
from msgspec.structs import replace

from unspool_schemas.chat import Tool
from unspool_schemas.json_checks import shown
from unspool_workers.grammars.keywords import JSON_TYPES, Schema, places, subschemas
from unspool_workers.grammars.matcher import CompiledGrammar
from unspool_workers.grammars.replies import reply_grammar
from unspool_workers.params import Constraint
from unspool_workers.runtime.errors import Unenforceable

# No grammar can enforce these in general.
_UNENFORCEABLE = (
    "uniqueItems", "contains", "minContains", "maxContains", "not", "if", "then", "else",
    "propertyNames", "dependencies", "dependentRequired", "dependentSchemas",
    "unevaluatedProperties", "unevaluatedItems", "$dynamicRef", "$recursiveRef",
)  # fmt: skip
_MAX_PROPERTIES_TRIED = 64  # each try is a compilation


class Compiler:
    def __init__(
        self,
        table: LLTokenizer,
        special_tokens: Mapping[str, int],
        reasoning_parser: str | None,
        tool_call_parser: str | None,
        after_reasoning: bool,
    ) -> None:
        self._table, self._special_tokens = table, special_tokens
        self._formats = reasoning_parser, tool_call_parser, after_reasoning

    def compile(self, constraint: Constraint) -> CompiledGrammar:
        """Compile the constraint, or raise `Unenforceable`.

        A tool that is not `strict` is held to as much of its schema as can be enforced.
        """
        with suppress(Unenforceable):
            return self._compile(constraint)
        if constraint.answer and "json" in constraint.answer:
            self._check(constraint.answer["json"], self._compile_answer, "")
        tools = [self._enforceable(tool, constraint.forces_a_call) for tool in constraint.tools]
        return self._compile(replace(constraint, tools=tools))

    def _compile(self, constraint: Constraint) -> CompiledGrammar:
        try:
            source = reply_grammar(constraint, *self._formats, self._special_tokens)
        except RecursionError:
            raise Unenforceable("its schema refers to itself without end, or too deeply") from None
        except Unenforceable:
            raise
        except (AttributeError, LookupError, TypeError, ValueError, OverflowError) as error:
            raise Unenforceable(f"its schema is malformed ({shown(repr(error))})") from None
        return CompiledGrammar(self._table, source)

    def _compile_answer(self, schema: Schema) -> None:
        reasoning, _, after_reasoning = self._formats
        without_calls = Compiler(
            self._table, self._special_tokens, reasoning, None, after_reasoning
        )
        without_calls._compile(Constraint(answer={"json": schema}))

    def _enforceable(self, tool: Tool, is_forced: bool) -> Tool:
        def with_schema(schema: Schema) -> Tool:
            return {"type": "function", "function": {**tool["function"], "parameters": schema}}

        def compile_call(schema: Schema) -> None:
            self._compile(Constraint(tools=[with_schema(schema)], forces_a_call=True))

        function = tool["function"]
        if "parameters" not in function or not (is_forced or function.get("strict")):
            return tool
        if function.get("strict"):
            self._check(function["parameters"], compile_call, f"in the tool `{function['name']}`")
            return tool
        for schema in _ever_looser_schemas(function["parameters"], compile_call):
            if _compiles(schema, compile_call):
                return with_schema(schema)
        return with_schema({"type": "object"})

    def _check(self, schema: Schema, compile_: Callable[[Schema], None], owner: str) -> None:
        try:
            compile_(schema)
        except Unenforceable as error:
            place = _place_of(error.reason, schema, compile_)
            where = filter(None, (owner, place and f"at `{shown(place, 160)}`", error.reason))
            raise Unenforceable(", ".join(where)) from None


def _compiles(schema: Schema, compile_: Callable[[Schema], None]) -> bool:
    with suppress(Unenforceable):
        compile_(schema)
        return True
    return False


def _place_of(reason: str, schema: Schema, compile_: Callable[[Schema], None]) -> str | None:
    """The JSON pointer of the part of `schema` that failed to compile, or None if it is unknown."""
    faulty = next(_faulty_properties(schema, compile_), None)
    start = "#" if faulty is None else f"#/properties/{faulty}"
    named = [each for each in _UNENFORCEABLE if f'"{each}"' in reason or f"`{each}`" in reason]
    found = [place for place, part in places(schema) if not part.keys().isdisjoint(named)]
    within = [place for place in found if f"{place}/".startswith(f"{start}/")]
    return next(iter(within + found), None if faulty is None else start)


def _faulty_properties(schema: Schema, compile_: Callable[[Schema], None]) -> Iterator[str]:
    """Yield the names of the properties that keep the schema from compiling.

    Each is tried with all the others replaced by plain strings. If the schema fails even with every
    property replaced, the fault is elsewhere, and nothing is yielded.
    """
    properties = schema.get("properties")
    if not isinstance(properties, dict) or len(properties) > _MAX_PROPERTIES_TRIED:
        return
    anything: Schema = {name: {"type": "string"} for name in properties}
    if _compiles(schema | {"properties": anything}, compile_):
        for name, value in properties.items():
            if not _compiles(schema | {"properties": anything | {name: value}}, compile_):
                yield name


def _ever_looser_schemas(schema: Schema, compile_: Callable[[Schema], None]) -> Iterator[Schema]:
    yield schema
    schema = deepcopy(schema)
    for part in subschemas(schema):
        for keyword in _UNENFORCEABLE:
            # An empty `not` is kept, because respelling.py can handle it.
            if not (keyword == "not" and part.get(keyword) == {}):
                part.pop(keyword, None)
        if "oneOf" in part and "anyOf" not in part:
            part["anyOf"] = part.pop("oneOf")
    yield schema
    for name in list(_faulty_properties(schema, compile_)):
        schema["properties"][name] = _type_only(schema["properties"][name])
    yield schema
    if isinstance(properties := schema.get("properties"), dict):
        types = {name: _type_only(value) for name, value in properties.items()}
        yield {"properties": types, "required": schema.get("required", [])}


def _type_only(schema: Any) -> Schema:
    named = schema.get("type") if isinstance(schema, dict) else None
    return {"type": named} if named in JSON_TYPES else {}
