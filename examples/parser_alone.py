"""Parse a model's raw text as it arrives. This needs no Redis and no model.

Run: python examples/parser_alone.py
"""

from unspool.parsing import Parser

PIECES = [
    "<think>I need the ti",
    "de table.</thi",
    "nk>Checking.<tool_",
    'call>{"name": "high_tide", "arguments": {"po',
    'rt": "Cork"}}</tool_call>',
]

tools = [{"type": "function", "function": {"name": "high_tide"}}]
parser = Parser(reasoning_parser="qwen3", tool_call_parser="hermes", tools=tools)
for piece in PIECES:
    for event in parser.feed(piece):
        print(event)
for event in parser.finish("stop"):
    print(event)
