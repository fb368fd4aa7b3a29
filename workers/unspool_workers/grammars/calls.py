"""The grammar for tool calls. It is built from the same `ToolFormat` row that the parser uses."""

import json
from collections.abc import Callable

from unspool.parsing import JsonArray, JsonObject, NamedJson, Tagged
from unspool.parsing.families.base import ToolFormat
from unspool.parsing.families.channels import Channels
from unspool.parsing.families.json_calls import JsonSequence
from unspool.parsing.families.named_calls import Gemma, Mistral, Pythonic
from unspool_schemas.chat import Function
from unspool_workers.grammars.keywords import Schema
from unspool_workers.grammars.lark import Grammar, one_of, quoted
from unspool_workers.grammars.literals import GemmaLiterals, PythonLiterals
from unspool_workers.grammars.respelling import prepared
from unspool_workers.grammars.schemas import leaves
from unspool_workers.grammars.tagged import TaggedArguments
from unspool_workers.params import Constraint
from unspool_workers.runtime.errors import Unenforceable


class Calls:
    def __init__(self, grammar: Grammar, row: ToolFormat, constraint: Constraint) -> None:
        self._grammar, self._row = grammar, row
        self._allows_many = constraint.allows_many_calls
        self._schemas = {
            tool["function"]["name"]: _schema_of(tool["function"], constraint.forces_a_call)
            for tool in constraint.tools
        }

    def after_opener(self) -> str:
        """An expression for the text after the first opener, up to the end of the last call."""
        row, markup = self._row, self._grammar.markup
        match row:
            case JsonObject():
                space = row.closer.removesuffix(row.closer.lstrip())
                call = self._any(lambda name: self._call_object(name, before=space))
                return self._blocks(call, between=space)
            case JsonArray():
                return f"{self._array()} {markup(row.closer)}"
            case JsonSequence():
                return self._several(self._any(lambda n: self._call_object(n, "parameters")), "; ")
            case Mistral():
                special = self._grammar.special_tokens
                if row.opener in special and "[ARGS]" not in special:  # older Mistral models
                    return self._array()
                return self._blocks(self._any(lambda n: f"{markup(n + '[ARGS]')} {self._json(n)}"))
            case NamedJson():
                call = self._any(lambda name: self._named(row, name))
                between = "\n" if "\n" in row.call_end else ""
                return f"{self._several(call, between)} {markup(row.closer)}"
            case Gemma():
                return self._blocks(self._any(self._gemma))
            case Tagged():
                call = self._any(lambda name: self._tagged(row, name))
                if row.line_based or not row.closer:
                    return self._blocks(call, between="\n" if "\n" in row.call_end else "")
                return f"{self._several(call, '')} {markup(row.closer)}"
            case Pythonic():
                first, later = (self._any(lambda n, b=b: self._python(n, b)) for b in ("[", ", "))  # type: ignore[misc]
                return f'{first} {later + "*" if self._allows_many else ""} "]"'
            case Channels():
                return self._any(self._message)
        raise Unenforceable(f"there is no grammar for the tool family {type(row).__name__}")

    def _any(self, call_to: Callable[[str], str]) -> str:
        return self._grammar.rule(one_of(map(call_to, self._schemas)))

    def _several(self, item: str, separator: str) -> str:
        return f"{item} ({self._grammar.markup(separator)} {item})*" if self._allows_many else item

    def _blocks(self, call: str, between: str = "") -> str:
        block = f"{call} {self._grammar.markup(self._row.closer)}"
        return self._several(block, between + self._row.opener)

    def _json(self, name: str) -> str:
        return self._grammar.json(self._schemas[name])

    def _objects(self, name: str, body_of: Callable[[Schema], str]) -> str:
        return one_of(map(body_of, leaves(self._schemas[name], self._schemas[name])))

    def _call_object(self, name: str, key: str = "arguments", before: str = "") -> str:
        head = f'{before}{{"name": {json.dumps(name, ensure_ascii=False)}, "{key}": '
        return f'{quoted(head)} {self._json(name)} "}}"'

    def _array(self) -> str:
        return f'"[" {self._several(self._any(self._call_object), ", ")} "]"'

    def _named(self, row: NamedJson, name: str) -> str:
        call = row.call.replace("{name}", name).replace("{id}", f"functions.{name}:{{count}}")
        head = " /[0-9]{1,4}/ ".join(map(self._grammar.markup, call.split("{count}")))
        return f"{head} {self._json(name)} {self._grammar.markup(row.call_end)}"

    def _tagged(self, row: Tagged, name: str) -> str:
        markup = self._grammar.markup
        arguments = self._objects(name, TaggedArguments(self._grammar, row, self._schemas[name]).of)
        return f"{markup(row.call.replace('{name}', name))} {arguments} {markup(row.call_end)}"

    def _gemma(self, name: str) -> str:
        arguments = self._objects(name, GemmaLiterals(self._grammar, self._schemas[name]).pairs)
        return f'{quoted(f"call:{name}{{")} {arguments} "}}"'

    def _python(self, name: str, before: str) -> str:
        arguments = self._objects(name, PythonLiterals(self._grammar, self._schemas[name]).keywords)
        return f'{quoted(f"{before}{name}(")} {arguments} ")"'

    def _message(self, name: str) -> str:
        header = f"<|channel|>commentary to=functions.{name} <|constrain|>json<|message|>"
        return f"{self._grammar.markup(header)} {self._json(name)}"


def _schema_of(function: Function, is_forced: bool) -> Schema:
    """Return the schema to enforce on a function's arguments.

    If the model is free not to call a tool, any object is allowed unless the tool is `strict`.
    """
    if not (is_forced or function.get("strict")):
        return {"type": "object"}
    schema = {**function.get("parameters", {"properties": {}}), "type": "object"}
    if schema.get("properties") == {} and schema.keys() <= {
        "type",
        "properties",
        "title",
        "description",
    }:
        schema["additionalProperties"] = False  # how libraries say "no parameters"
    return prepared(schema)
