"""The token streams that every parser is timed on, with what must come out of each."""

import json
from dataclasses import dataclass
from typing import Any

from tests.support.servers import SMALL_MODEL  # importing it also turns the peers' telemetry off

Call = tuple[str, dict[str, Any]]
Parsed = tuple[str, list[Call]]  # content, without the whitespace round it, and calls

FORMATS = ("hermes", "minimax_m2")
SHORTER, LONGER = "1,000-token call", "16,000-token call"

# One token each in the models that write these formats.
_ADDED_TOKENS = [
    f"<{slash}{name}>"
    for name in ("think", "tool_call", "minimax:tool_call")
    for slash in ("", "/")
]
_PARAMETERS = {
    "tide_table": {"harbour": "string", "days": "integer"},
    "write_file": {"path": "string", "text": "string"},
}
TOOLS: list[dict[str, Any]] = [
    {
        "type": "function",
        "function": {
            "name": name,
            "parameters": {
                "type": "object",
                "properties": {key: {"type": kind} for key, kind in kinds.items()},
            },
        },
    }
    for name, kinds in _PARAMETERS.items()
]

SHORT_CALLS: list[Call] = [
    ("tide_table", {"harbour": "Gull Point", "days": 3}),
    ("tide_table", {"harbour": "Reed Bay", "days": 5}),
]

_PARAGRAPH = (
    "The tide comes in twice a day, about fifty minutes later each time. At Gull Point the range "
    "is 4.2 metres at springs, so the causeway floods well before high water. Leave early, and "
    "ask the harbour office if the wind has been westerly for more than a day.\n\n"
)
_FUNCTION = '''def depth_at_berth_{number}(readings, draught):
    """Return the hours in which the boat stays afloat."""
    hours = []
    for reading in readings:
        if reading["height"] < draught + {number} / 100:
            print(f"Aground at {{reading['time']}}")
        else:
            hours.append(reading["time"])
    return hours


'''


@dataclass(frozen=True)
class Stream:
    format: str
    name: str
    ids: list[int]
    deltas: list[str]  # one for each token
    expected: Parsed


def load_tokenizer() -> Any:
    from transformers import AutoTokenizer

    tokenizer: Any = AutoTokenizer.from_pretrained(SMALL_MODEL, model_max_length=1 << 20)
    tokenizer.add_tokens(_ADDED_TOKENS)
    return tokenizer


def make_streams(tokenizer: Any) -> list[Stream]:
    streams = []
    for format in FORMATS:
        replies: dict[str, Parsed] = {
            "prose": ((_PARAGRAPH * 16).strip(), []),
            "two short calls": ("", SHORT_CALLS),
            SHORTER: ("", [long_call(tokenizer, format, 1_000)]),
            LONGER: ("", [long_call(tokenizer, format, 16_000)]),
        }
        for name, (content, calls) in replies.items():
            ids = tokenizer.encode(content + _render(format, calls), add_special_tokens=False)
            deltas = [tokenizer.decode([token]) for token in ids]
            streams.append(Stream(format, name, ids, deltas, (content, calls)))
    return streams


def long_call(tokenizer: Any, format: str, tokens: int) -> Call:
    """A call that writes source code, about `tokens` long in this format."""
    code = "".join(_FUNCTION.format(number=number) for number in range(tokens // 50))
    written = json.dumps(code) if format == "hermes" else code
    size = len(code) * tokens // len(tokenizer.encode(written, add_special_tokens=False))
    return "write_file", {"path": "berths.py", "text": code[:size].rstrip()}


def _render(format: str, calls: list[Call]) -> str:
    if format == "hermes":
        objects = (json.dumps({"name": name, "arguments": arguments}) for name, arguments in calls)
        return "\n".join(f"<tool_call>\n{text}\n</tool_call>" for text in objects)
    lines = []
    for name, arguments in calls:
        lines.append(f'<invoke name="{name}">')
        lines += [f'<parameter name="{key}">{text}</parameter>' for key, text in arguments.items()]
        lines.append("</invoke>")
    return "\n".join(["<minimax:tool_call>", *lines, "</minimax:tool_call>"]) if calls else ""
