"""Ten JSON schemas. Each bounds its texts, so that even a random model comes to an end."""


def record(**properties):
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


def text(longest):
    return {"type": "string", "maxLength": longest}


def whole(low, high):
    return {"type": "integer", "minimum": low, "maximum": high}


def several(item, fewest, most):
    return {"type": "array", "items": item, "minItems": fewest, "maxItems": most}


BOOLEAN = {"type": "boolean"}
PERSON = record(
    first_name=text(12),
    last_name=text(12),
    age=whole(0, 120),
    is_student=BOOLEAN,
    home_city=text(16),
    account_type={"enum": ["free", "standard", "premium"]},
)
SCHEMAS = [
    PERSON,
    record(größe=whole(-5, 250), prénom=text(6), straße=text(6)),
    record(名前=text(4), 年齢=whole(1, 99), 色={"enum": ["赤", "青", "🟢"]}),
    record(**{'a "quoted"\\key\n': BOOLEAN, "e\u0301\u212b": {"const": "<|endoftext|>"}}),
    several(whole(-1000, 1000), 2, 5),
    record(code={"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"}),
    record(day={"type": "string", "format": "date"}, step=whole(0, 500) | {"multipleOf": 25}),
    {"anyOf": [{"type": "null"}, record(имя=text(5)), several(BOOLEAN, 1, 3)]},
    record(line=several({"$ref": "#/$defs/point"}, 1, 3))
    | {"$defs": {"point": record(x=whole(0, 9), y=whole(0, 9))}},
    record(id=whole(1, 9), note=text(8), tags=several(text(3), 0, 2)) | {"required": ["id"]},
]
