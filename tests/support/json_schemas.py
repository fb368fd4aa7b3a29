"""Schemas for tests. The values of `SCHEMAS` are short, so that a weak model can finish them."""


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


def array(items, least=1, most=2):
    return {"type": "array", "items": items, "minItems": least, "maxItems": most}


def pattern(text):
    return {"type": "string", "pattern": text}


WORD = {"type": "string", "maxLength": 10}
SMALL = {"type": "integer", "minimum": 0, "maximum": 99}
FLAG = {"type": "boolean"}

SCHEMAS = [
    WORD,
    FLAG,
    {"type": "null"},
    {"type": "integer", "minimum": -40, "exclusiveMaximum": -30},
    {"type": "integer", "minimum": 10, "maximum": 90, "multipleOf": 7},
    {"enum": ["red", 3, None, [1]]},
    {"enum": ["潮汐", "🌊", "Ærø"]},
    {"const": {"tide": "haute", "é": [1, 2]}},
    pattern(r"^[A-Z]{2}-\d{3}$"),
    pattern("^[ぁ-ん]{2,4}$"),
    {"type": "string", "format": "date"},
    {"type": "string", "minLength": 6, "maxLength": 8},
    record(name=WORD, age=SMALL),
    record(港=WORD, größe={"enum": ["klein", "groß"]}),
    record(a=record(b=record(c=record(d=FLAG)))),
    {**record(city=WORD, rain=FLAG), "required": ["rain"]},
    {**record(n=SMALL), "additionalProperties": False},
    {"type": "object", "additionalProperties": FLAG, "maxProperties": 0},
    record(**{'say "hi"': FLAG, "a/b": SMALL}),
    array(SMALL, 3, 3),
    array(array(FLAG)),
    array(record(id=SMALL)),
    {"type": "array", "prefixItems": [WORD, SMALL], "items": False, "minItems": 2},
    {"anyOf": [record(error=WORD), record(value=SMALL)]},
    record(v={"anyOf": [SMALL, {"type": "null"}]}, w={"type": ["boolean", "null"]}),
    {"oneOf": [{**record(kind={"const": k}), "additionalProperties": False} for k in "ab"]},
    {"allOf": [SMALL, {"minimum": 90}]},
    {**record(at={"$ref": "#/$defs/spot"}), "$defs": {"spot": record(x=SMALL, y=SMALL)}},
    {**array({"$ref": "#/definitions/tag"}), "definitions": {"tag": {"enum": ["a", "b"]}}},
    record(first=record(n=SMALL), again={"$ref": "#/properties/first"}),
]


def holding(schema, **more):
    return {"type": "object", "properties": {"v": schema, **more}, "required": ["v"]}


def in_array(schema):
    return {"type": "array", "items": schema}


def chain(length, wrap, reference="#/$defs/d{}"):
    """A schema of `length` definitions, each of which is `wrap` of a reference to the next."""
    links = {
        f"d{i}": {"$anchor": f"d{i}"} | wrap({"$ref": reference.format(i + 1)})
        for i in range(length)
    }
    last = {f"d{length}": {"$anchor": f"d{length}", "type": "null"}}
    return holding({"$ref": reference.format(0)}) | {"$defs": links | last}
