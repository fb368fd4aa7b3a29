"""Grammars for tool call arguments that are written in Python's or Gemma's syntax."""

import json
import re
from abc import ABC, abstractmethod
from typing import Any

from unspool_workers.grammars.keywords import Schema
from unspool_workers.grammars.lark import BARE_KEY, Grammar, one_of, quoted
from unspool_workers.grammars.schemas import (
    array_of,
    check_keywords,
    leaves,
    members,
    raw_strings,
    self_contained,
)
from unspool_workers.runtime.errors import Unenforceable


class _Literals(ABC):
    comma: str
    words: dict[Any, str]  # how this syntax writes True, False and None

    def __init__(self, grammar: Grammar, root: Schema) -> None:
        self._grammar, self._root = grammar, root
        # The rule for each schema, by its JSON. A schema that refers to itself reuses its rule.
        self._rules: dict[str, str] = {}

    @abstractmethod
    def _string(self, leaf: Schema) -> str: ...

    @abstractmethod
    def _key(self, key: str | None) -> str:
        """The expression for a key and the separator after it. With None, any key is allowed."""

    def value(self, schema: Any) -> str:
        key = json.dumps(schema)
        if key not in self._rules:
            self._rules[key] = self._grammar.rule()
            choices = one_of(map(self._leaf, leaves(schema, self._root)))
            self._grammar.define(self._rules[key], choices)
        return self._rules[key]

    def pairs(self, leaf: Schema, key_of: Any = None) -> str:
        key_of, comma = key_of or self._key, quoted(self.comma)
        listed = members(leaf)
        if listed is None:
            pair = f"{key_of(None)} {self.value(leaf.get('additionalProperties', True))}"
            return f"({pair} ({comma} {pair})*)?"
        items = [(f"{key_of(key)} {self.value(schema)}", needed) for key, schema, needed in listed]
        return self._grammar.in_order(items, comma)

    def _leaf(self, leaf: Schema) -> str:
        kind, constant = leaf["type"], leaf.get("const")
        if kind == "string":
            return self._string(leaf)
        if kind in ("boolean", "null"):
            check_keywords(leaf, "const")
            values = [constant] if "const" in leaf or kind == "null" else [True, False]
            return one_of(quoted(self.words[value]) for value in values)
        if kind == "object":
            return f'"{{" {self.pairs(leaf)} "}}"'
        if kind == "array":
            items = array_of(leaf, lambda schema, _: self.value(schema), quoted(self.comma))
            return f'"[" {items} "]"'
        return self._grammar.json(self_contained(leaf, self._root))


class PythonLiterals(_Literals):
    """Arguments in Python's syntax. Strings are written as JSON, which Python also accepts."""

    comma = ", "
    words = {True: "True", False: "False", None: "None"}  # noqa: RUF012

    def keywords(self, leaf: Schema) -> str:
        return self.pairs(leaf, self._keyword)

    def _keyword(self, key: str | None) -> str:
        if key is not None and not re.fullmatch(r"[\w.-]+", key):
            raise Unenforceable(f"the parameter {key!r} cannot be written as a Python keyword")
        return f'{BARE_KEY} "="' if key is None else quoted(key + "=")

    def _string(self, leaf: Schema) -> str:
        return self._grammar.json(self_contained(leaf, self._root))

    def _key(self, key: str | None) -> str:
        leaf = {"type": "string"} if key is None else {"const": key}
        return f'{self._string(leaf)} ": "'


class GemmaLiterals(_Literals):
    comma = ","
    words = {True: "true", False: "false", None: "null"}  # noqa: RUF012

    def __init__(self, grammar: Grammar, root: Schema, quote: str) -> None:
        super().__init__(grammar, root)
        self._quote = quote

    def _string(self, leaf: Schema) -> str:
        body = self._grammar.markup(self._quote, after=raw_strings([leaf], [self._quote]))
        return f"{self._grammar.markup(self._quote)} {body}"

    def _key(self, key: str | None) -> str:
        if key is None:
            return f'{BARE_KEY} ":"'
        if re.fullmatch(r"[\w$.-]+", key):
            return quoted(key + ":")
        return f'{self._string({"const": key})} ":"'
