"""The JSON Schema of the wire messages. Types generated from it can read later versions' output."""

import re
from collections.abc import Collection, Sequence
from typing import Any, get_args

import msgspec

from unspool_schemas.events import Event, FinishReason
from unspool_schemas.tidying import Schema, parts_of


def schema_components(
    kinds: Sequence[Any], ref_template: str
) -> tuple[list[Schema], dict[str, Schema]]:
    """A schema for each of `kinds`, and the definitions to which they refer, events among them."""
    (known, *schemas), definitions = msgspec.json.schema_components(
        [Event, *kinds], ref_template=ref_template
    )

    def reference(name: str) -> Schema:
        return {"$ref": ref_template.format(name=name)}

    types = {kind.__name__: kind.__struct_config__.tag for kind in get_args(Event)}
    for name, tag in types.items():
        definitions[name]["properties"]["type"] = {
            "description": "Which event this is.",
            "type": "string",
            "const": tag,
        }
    for part in parts_of({"$defs": definitions}):
        if part.get("enum") == sorted(get_args(FinishReason)):
            part.update(type="string", examples=part.pop("enum"))
    events = {
        # This union has no discriminator, because one refuses every value that it does not list.
        "Event": {
            "title": "Event",
            "description": "One event of a job's stream.",
            "anyOf": [reference("KnownEvent"), reference("UnknownEvent")],
        },
        "KnownEvent": {"title": "KnownEvent", "description": "An event of this version.", **known},
        "UnknownEvent": _unknown_event(types.values()),
    }
    return [reference("Event") if each == known else each for each in schemas], events | definitions


def _unknown_event(known_types: Collection[str]) -> Schema:
    return {
        "title": "UnknownEvent",
        "description": "An event from a later version. Skip it: it is never a job's last.",
        "type": "object",
        "properties": {
            "type": {
                "description": "Any type but those of `KnownEvent`.",
                "type": "string",
                "pattern": f"^{_anything_but(known_types)}",
            }
        },
        "required": ["type"],
    }


def _anything_but(words: Collection[str]) -> str:
    """A pattern that matches at the start of every string except these.

    `not` or a look-ahead would be shorter. But generators of types ignore the first, and Go's and
    Rust's regular expressions refuse the second.
    """
    initials = sorted({word[0] for word in words if word})
    choices = [] if "" in words else ["$"]
    choices.append(f"[^{re.escape(''.join(initials))}]" if initials else r"[\s\S]")
    for initial in initials:
        rests = [word[1:] for word in words if word.startswith(initial)]
        choices.append(re.escape(initial) + _anything_but(rests))
    return f"({'|'.join(choices)})"
