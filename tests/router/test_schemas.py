"""Schemas as pydantic and zod write them."""

import json
from pathlib import Path
from typing import Annotated, Literal

import pydantic
import pytest

from kvbaton import KvbatonError
from kvbaton.common.grammars import Grammars, Vocabulary
from kvbaton.router.text.lark import json_rule
from kvbaton.router.text.schemas import enforceable
from tests.support.tiny import EOS, VOCABULARY, byte_tokenizer

GRAMMARS = Grammars(Vocabulary(byte_tokenizer().to_str().encode(), VOCABULARY, frozenset([EOS])))


def accepts(schema, value, strict=True):
    matcher = GRAMMARS.matcher(f"start: {json_rule(enforceable(schema, strict, 'It', 'tools'))}")
    return matcher.consume_tokens(list(json.dumps(value).encode())) and matcher.is_accepting()


class Cat(pydantic.BaseModel):
    kind: Literal["cat"] = "cat"


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]
    home: Path
    secret: pydantic.SecretStr


def tagged(tag):
    return {"type": "object", "properties": {"t": {"const": tag}}, "required": ["t"]}


PET = pydantic.TypeAdapter(Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]).json_schema()
RECORD = {"type": "object", "propertyNames": {"type": "string"}, "additionalProperties": {"type": "integer"}}


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (RECORD, {"a": 1}, {"a": "1"}),
        ({"anyOf": [{"not": {}}, {"type": "string"}]}, "a", 1),
        ({"type": "string", "format": "path", "maxLength": 2}, "/a", "/ab"),
        ({"items": {"anyOf": [{"type": "string", "format": "date"}, RECORD]}}, ["2020-01-02"], ["soon"]),
        ({"type": "array", "uniqueItems": False, "then": False}, [1, 1], {}),
        (
            {"type": "string", "format": "email", "pattern": r"^(?!\.)(?!.*\.\.)[a-z.]+@a\.b$"},
            "a@a.b",
            "a..a@a.b",
        ),
        ({"type": "integer", "minimum": 0, "maximum": 2**64}, 5, -5),
        (PET, {"kind": "dog", "home": "/", "secret": "s"}, {}),
        ({"oneOf": [tagged(1), tagged(2)]}, {"t": 2}, {"t": 3}),
        # Keywords as the names of properties, and as data.
        (
            {"properties": {"title": RECORD, "not": {"const": {"format": "x"}}}},
            {"not": {"format": "x"}},
            {"title": 1},
        ),
    ],
)
def test_keywords_that_constrain_nothing_are_dropped_and_the_others_hold(schema, good, bad):
    assert (accepts(schema, good), accepts(schema, bad)) == (True, False)


@pytest.mark.parametrize(
    ("inner", "keyword", "value"),
    [
        ({"type": "array", "uniqueItems": True}, "uniqueItems", [1]),
        ({"type": "string", "pattern": "^(?!a)"}, "pattern", "b"),
        ({"type": "object", "propertyNames": {"maxLength": 2}}, "propertyNames", {}),
        ({"not": {"type": "null"}}, "not", 1),
        ({"oneOf": [{"type": "number"}, {"minimum": 1}]}, "oneOf", 0),
        ({"$ref": "#/$defs/Missing"}, "$ref", 0),
        ({"properties": {"x": {}, "y": {}}, "minProperties": 2}, "minProperties", {}),
        ({"type": "text"}, "type", 0),
    ],
)
def test_a_constraint_that_cannot_be_enforced_is_named_or_alone_left_out(inner, keyword, value):
    schema = {"properties": {"a": {"anyOf": [{"type": "null"}, inner]}, "b": {"const": 1}}, "type": "object"}
    with pytest.raises(KvbatonError) as caught:
        enforceable(schema, True, "It", "tools")
    assert f"at #/properties/a/anyOf/1/{keyword} that" in caught.value.message
    assert "%json" not in caught.value.message
    assert (accepts(schema, {"a": value}, strict=False), accepts(schema, {"b": 2}, strict=False)) == (
        True,
        False,
    )
