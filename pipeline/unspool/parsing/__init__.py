"""A streaming parser for model output: text in; reasoning, content and tool calls out.

It does no I/O and needs no tokenizer. docs/formats.md has the rules, and shows how to add a format.
"""

from unspool.parsing.families.json_calls import JsonArray, JsonObject
from unspool.parsing.families.named_calls import NamedJson
from unspool.parsing.families.tagged_calls import Tagged
from unspool.parsing.parser import Parser
from unspool.parsing.reasoning import ReasoningFormat
from unspool.parsing.row import Signature
from unspool.parsing.token_ids import ReasoningTokens

__all__ = [
    "JsonArray",
    "JsonObject",
    "NamedJson",
    "Parser",
    "ReasoningFormat",
    "ReasoningTokens",
    "Signature",
    "Tagged",
]
