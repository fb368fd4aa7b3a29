"""Grammars over single bytes, which need no model's tokenizer."""

from llguidance import LLTokenizer

from unspool_workers.grammars.compiling import Compiler
from unspool_workers.grammars.matcher import Matcher

BYTES = LLTokenizer("byte")


def compiled(constraint, calls=None):
    return Compiler(BYTES, {}, None, calls, False).compile(constraint)


def allows(grammar, text):
    end = Matcher(grammar).followed_by(list(text.encode()))
    return bool(end and end._state.is_accepting())
