"""The grammar for tool calls. It is built from the same `ToolFormat` row that the parser uses."""

import json
from collections.abc import Callable
from functools import partial

from unspool.parsing.call_objects import USUAL_KEYS
from unspool.parsing.families import inkling, muse
from unspool.parsing.families.base import ToolFormat
from unspool.parsing.families.harmony import Harmony
from unspool.parsing.families.json_calls import JsonArray, JsonCalls, JsonObject, JsonSequence
from unspool.parsing.families.literal_calls import Gemma, Pythonic
from unspool.parsing.families.named_calls import Mistral, NamedJson
from unspool.parsing.families.nested_calls import NestedTags
from unspool.parsing.families.tagged_calls import Tagged
from unspool.parsing.patterns import usual
from unspool_schemas.chat import Function
from unspool_workers.grammars.keywords import Schema
from unspool_workers.grammars.lark import Grammar, one_of, quoted
from unspool_workers.grammars.literals import GemmaLiterals, PythonLiterals
from unspool_workers.grammars.nested import NestedArguments
from unspool_workers.grammars.respelling import prepared
from unspool_workers.grammars.schemas import leaves
from unspool_workers.grammars.tagged import TaggedArguments
from unspool_workers.params import Constraint
from unspool_workers.runtime.errors import Unenforceable


def openers_of(row: ToolFormat) -> list[str]:
    """What a grammar writes before `Calls.after_opener`. With no block, that is a call's start."""
    openers = row.block_openers or ((row.call_lead,) if row.has_lone_calls else ())
    return [usual(opener) for opener in openers]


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
        row = self._row
        closer = self._grammar.template(row.closer)
        space = row.closer.removesuffix(row.closer.lstrip())  # it also follows the opener
        match row:
            case JsonObject():
                call = self._any(partial(self._call_object, before=space))
                return self._blocks(call if space else f"/[ \\n]/? {call}", between=space)
            case JsonArray():
                return f'{self._list(self._call_object, "[", ", ")} "]" {closer}'
            case JsonSequence():
                return f"{self._list(self._call_object, space, row.separator)} {closer}"
            case Mistral():
                special = self._grammar.special_tokens
                if row.opener in special and "[ARGS]" not in special:  # older Mistral models
                    return f'{self._list(self._call_object, "[", ", ")} "]"'
                return self._blocks(self._any(self._mistral))
            case NamedJson() | Tagged() if not row.opener:
                first = self._any(partial(self._marked_call, row, without=row.call_lead))
                later = self._any(partial(self._marked_call, row))
                return self._then(first, f'"\\n"? {later}')
            case NamedJson():
                call = self._any(partial(self._marked_call, row))
                between = "\n" if "\n" in row.call_end else ""
                return f"{self._several(call, between)} {closer}"
            case Tagged():
                call = self._any(partial(self._marked_call, row))
                if row.line_based or row.has_block_for_each_call or not row.closer:
                    return self._blocks(call, between="\n" if "\n" in row.call_end else "")
                return f"{self._several(call, '')} {closer}"
            case Gemma():
                return self._blocks(self._any(partial(self._gemma, row)))
            case Pythonic(is_a_list=True):
                return f'{self._list(self._python, "[", ", ")} "]" {closer}'
            case Pythonic():
                return self._list(self._python, "", "\n") + f" {closer}"
            case Harmony():
                return self._any(self._harmony)
            case muse.Muse():
                return self._several(self._any(self._muse), row.between_messages)
            case inkling.Inkling():
                return self._several(self._any(self._inkling), row.between_messages)
        raise Unenforceable(f"there is no grammar for the tool family {type(row).__name__}")

    def _any(self, call_to: Callable[[str], str]) -> str:
        return self._grammar.rule(one_of(map(call_to, self._schemas)))

    def _then(self, first: str, later: str) -> str:
        return f"{first} ({later})*" if self._allows_many else first

    def _several(self, item: str, separator: str) -> str:
        return self._then(item, f"{self._grammar.markup(separator)} {item}")

    def _list(self, call_to: Callable[..., str], start: str, separator: str) -> str:
        """A list of calls.

        `start` or `separator` is part of each call's first lexeme. Free text could begin in the
        same way, and llguidance never backtracks: see lark.py.
        """
        first, later = (self._any(partial(call_to, before=text)) for text in (start, separator))
        return self._then(first, later)

    def _blocks(self, call: str, between: str = "") -> str:
        grammar = self._grammar
        block = f"{call} {grammar.template(self._row.closer)}"
        opener = one_of(grammar.markup(between + each) for each in openers_of(self._row))
        return self._then(block, f"{opener} {block}")

    def _json(self, name: str) -> str:
        return self._grammar.json(self._schemas[name])

    def _objects(self, name: str, body_of: Callable[[Schema], str]) -> str:
        return one_of(map(body_of, leaves(self._schemas[name], self._schemas[name])))

    def _call_object(self, name: str, before: str) -> str:
        row, written = self._row, json.dumps(name, ensure_ascii=False)
        name_key, (key, *_) = row.keys if isinstance(row, JsonCalls) else USUAL_KEYS
        start, head = before + "{", f'"{name_key}": {written}, "{key}": '
        if isinstance(row, JsonArray) and row.has_names_as_keys:
            head = f"{written}: "
        if isinstance(row, JsonArray) and row.index_key:
            up_to_index, after_index = quoted(f'{start}"{row.index_key}": "'), quoted(f'", {head}')
            return f'{up_to_index} /[0-9]{{1,4}}/ {after_index} {self._json(name)} "}}"'
        return f'{quoted(start + head)} {self._json(name)} "}}"'

    def _mistral(self, name: str) -> str:
        return f"{self._grammar.markup(name + '[ARGS]')} {self._json(name)}"

    def _marked_call(self, row: NamedJson | Tagged, name: str, without: str = "") -> str:
        """A call between the row's `call` and `call_end`, less the prefix `without`."""
        grammar, schema = self._grammar, self._schemas[name]
        if isinstance(row, NestedTags):
            arguments = self._objects(name, NestedArguments(grammar, row, schema).of)
        elif isinstance(row, Tagged):
            arguments = self._objects(name, TaggedArguments(grammar, row, schema).of)
        else:
            arguments = self._json(name)
        head = row.call.removeprefix(without).replace("{id}", "functions.{name}:{count}")
        return f"{grammar.template(head, name=name)} {arguments} {grammar.template(row.call_end)}"

    def _gemma(self, row: Gemma, name: str) -> str:
        literals = GemmaLiterals(self._grammar, self._schemas[name], row.quote)
        return f'{quoted(f"call:{name}{{")} {self._objects(name, literals.pairs)} "}}"'

    def _python(self, name: str, before: str) -> str:
        arguments = self._objects(name, PythonLiterals(self._grammar, self._schemas[name]).keywords)
        return f'{quoted(f"{before}{name}(")} {arguments} ")"'

    def _harmony(self, name: str) -> str:
        header = f"<|channel|>commentary to=functions.{name} <|constrain|>json<|message|>"
        return f"{self._grammar.markup(header)} {self._json(name)}"

    def _muse(self, name: str) -> str:
        markup, block = self._grammar.markup, muse.CALLS
        header = markup(f" to={name}<|message|>{block.opener}")
        return f"{header} {self._marked_call(block, name)} {markup(block.closer)}"

    def _inkling(self, name: str) -> str:
        head = f'{inkling.CALL_KIND}{{"name":{json.dumps(name, ensure_ascii=False)},"args":'
        starts = one_of(self._grammar.markup(before + head) for before in (name, ""))
        return f'{starts} {self._json(name)} "}}"'


def _schema_of(function: Function, is_forced: bool) -> Schema:
    """Return the schema to enforce on a function's arguments.

    If the model is free not to call a tool, any object is allowed unless the tool is `strict`.
    """
    if not (is_forced or function.get("strict")):
        return {"type": "object"}
    schema = {**function.get("parameters", {"properties": {}}), "type": "object"}
    has_other_keywords = schema.keys() - {"type", "properties", "title", "description"}
    if schema.get("properties") == {} and not has_other_keywords:
        schema["additionalProperties"] = False  # how libraries say "no parameters"
    return prepared(schema)
