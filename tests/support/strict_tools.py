"""Strict tools, whose parameters between them take every kind of value."""

SHORT = {"type": "string", "maxLength": 12}
SCHEMAS = {
    "plant": {
        "type": "object",
        "properties": {
            "crop": {"enum": ["kale", "韭菜", 'say "hi"']},
            "note": SHORT,
            "rows": {"type": "integer", "minimum": 1, "maximum": 40},
            "depth": {"anyOf": [{"type": "number", "minimum": 0, "maximum": 9}, {"type": "null"}]},
            "label": {"type": ["string", "integer", "boolean"], "maxLength": 6},
            "code": {"type": "string", "pattern": "^[A-Z]{2}-\\d{2}$"},
            "day": {"type": "string", "format": "date"},
        },
        "required": ["crop", "rows", "label"],
    },
    "plant.bed": {
        "type": "object",
        "properties": {
            "bed": {"$ref": "#/$defs/bed"},
            "tags": {"type": "array", "items": SHORT, "minItems": 1, "maxItems": 3},
            "covered": {"type": "boolean"},
        },
        "required": ["bed"],
        "$defs": {
            "bed": {
                "type": "object",
                "properties": {"name": SHORT, "next to": {"$ref": "#/$defs/bed"}},
                "required": ["name"],
            }
        },
    },
    "lock-up": {"type": "object", "properties": {}},
}
TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": schema, "strict": True}}
    for name, schema in SCHEMAS.items()
]
