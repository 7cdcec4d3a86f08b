"""Varied JSON schemas, bounded so that even a random model ends its reply."""


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


WORD = {"type": "string", "maxLength": 8}
DIGIT = {"type": "integer", "minimum": 0, "maximum": 9}
TREE = {"anyOf": [DIGIT, {"type": "null"}, {"type": "array", "items": {"$ref": "#/$defs/tree"}, "maxItems": 2}]}
SCHEMAS = [
    record(name=WORD, age={"type": "integer", "minimum": 18, "maximum": 99}),
    {"type": "array", "items": {"enum": ["red", "grün", "青", 7, None]}, "minItems": 2, "maxItems": 4},
    record(when={"type": "string", "format": "date"}, done={"type": "boolean"}),
    record(code={"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"}),
    {"anyOf": [record(kind={"const": "cat"}, lives=DIGIT), record(kind={"const": "dog"}, bark=WORD)]},
    {"$defs": {"tree": TREE}} | record(root={"$ref": "#/$defs/tree"}),
    {"type": "array", "prefixItems": [WORD, DIGIT, {"type": "boolean"}], "items": False, "minItems": 3},
    record(a=WORD, b=DIGIT, c=WORD) | {"required": ["b"]},
    record(outer=record(inner=record(step={"type": "integer", "multipleOf": 5, "minimum": -50, "maximum": 50}))),
    record(**{'a "key"/é': {"type": ["string", "null"], "minLength": 2, "maxLength": 4}}),
]
