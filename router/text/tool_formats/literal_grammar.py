"""Turns a JSON schema into a grammar for values in a syntax that differs from JSON.

Objects, arrays, choices and plain strings are in that syntax. Any other part of the schema, such as a number
or a string with a pattern, is written as JSON, which llguidance constrains and the parser takes as well.
"""

from typing import Any, Protocol

from kvbaton.router.text.lark import Lark, json_rule, literal
from kvbaton.router.text.schemas import ANNOTATIONS, Schema, json_types, problem_of, resolve, self_contained

_IGNORED = {*ANNOTATIONS, "$id", "$defs", "definitions"}
_ALL_TYPES = ["object", "array", "string", "number", "boolean", "null"]
# For each type, the keywords that are followed here.
_KEYWORDS = {
    "object": {"properties", "required", "additionalProperties"},
    "array": {"items", "minItems", "maxItems"},
    "string": {"minLength", "maxLength"},
}
_OF_ONE_TYPE = set().union(*_KEYWORDS.values())


class Syntax(Protocol):
    @property
    def comma(self) -> str: ...

    def spellings(self, value: Any) -> list[str]:
        """The ways to write the value. The usual one is first."""

    def write_key(self, key: str, is_argument: bool) -> str:
        """With what follows it before the value. `is_argument` is false for a key inside an argument."""

    def key_rule(self, is_argument: bool) -> str:
        """The right-hand side of a rule for any key, as `write_key` writes it."""

    def ordered(self, keys: list[str]) -> list[str]:
        """In the order in which the model writes them."""

    def string_rules(self, rule: str, shortest: int, longest: int | None, lark: Lark) -> str: ...


class LiteralGrammar:
    def __init__(self, prefix: str, root: Schema, syntax: Syntax, lark: Lark) -> None:
        """Each rule's name begins with `prefix`."""
        self._prefix, self._root, self._syntax, self._lark = prefix, root, syntax, lark
        self._names: dict[str, str] = {}  # by each schema's repr
        self._undefined: list[tuple[str, Schema]] = []
        self._rules: list[str] = []

    def value(self, schema: Any) -> str:
        """The name of a rule for the schema's values."""
        node = _constraints(schema)
        if (key := repr(node)) not in self._names:
            self._names[key] = f"{self._prefix}_value_{len(self._names)}"
            self._undefined.append((self._names[key], node))
        return self._names[key]

    def json(self, schema: Schema) -> str:
        return self._define(json_rule(self_contained(schema, self._root)))

    def members(self, schema: Schema, is_argument: bool) -> str | None:
        """What stands between an object's brackets. None if its schema has other constraints too."""
        node, syntax, comma = _constraints(schema), self._syntax, literal(self._syntax.comma)
        properties, required = node.get("properties", {}), node.get("required", [])
        if not (node.keys() <= {"type", *_KEYWORDS["object"]} and properties.keys() >= set(required)):
            return None
        if not properties:
            if not self._has_values(others := node.get("additionalProperties", True)):
                return '""'
            member = self._define(f"{syntax.key_rule(is_argument)} {self.value(others)}")
            return f"({member} ({comma} {member})*)?"
        # The members from some key on: as the object's first, and as those that follow another.
        first = later = '""'
        for key in reversed(syntax.ordered(list(properties))):
            if key in required or self._has_values(properties[key]):
                member = (
                    f"{self._lark.texts(syntax.write_key(key, is_argument))} {self.value(properties[key])}"
                )
                first = self._define(f"{member} {later}" + ("" if key in required else f" | {first}"))
                later = self._define(f"({comma} {member}){'' if key in required else '?'} {later}")
        return first

    def rules(self) -> str:
        """Defines every rule that has been named."""
        while self._undefined:
            name, node = self._undefined.pop()
            self._define(self._in_syntax(name, node) or self.json(node), name)
        return "\n".join(self._rules)

    def _in_syntax(self, name: str, node: Schema) -> str | None:
        """The right-hand side of the node's rule, or None if the value has to be JSON."""
        keywords, types = node.keys() - {"type"}, node.get("type", _ALL_TYPES)
        if keywords in ({"enum"}, {"const"}):
            values = node["enum"] if "enum" in node else [node["const"]]
            return self._one_of([value for value in values if _is_of(types, value)])
        if node.keys() == {"$ref"} and (target := resolve(node["$ref"], self._root)) is not None:
            return self.value(target)
        if node.keys() == {"anyOf"}:
            return self._any_of(node["anyOf"])
        if isinstance(types, list):
            return (
                self._any_of([node | {"type": each} for each in types]) if keywords <= _OF_ONE_TYPE else None
            )
        if not keywords <= _OF_ONE_TYPE:
            return None
        node = {keyword: node[keyword] for keyword in _KEYWORDS.get(types, set()) & keywords}
        match types:
            case "object" if members := self.members(node, is_argument=False):
                return f'"{{" {members} "}}"'
            case "array" if not isinstance(node.get("items"), list):
                return f'"[" {self._items(node)} "]"'
            case "string":
                shortest, longest = _bounds(node, "Length")
                self._rules.append(self._syntax.string_rules(f"{name}_string", shortest, longest, self._lark))
                return f"{name}_string"
            case "boolean" | "null":
                return self._one_of([True, False] if types == "boolean" else [None])
        return None

    def _items(self, node: Schema) -> str:
        fewest, most = _bounds(node, "Items")
        if most == 0 or not self._has_values(node.get("items", True)):
            return ""
        item = self.value(node.get("items", True))
        count = f"{{{max(fewest - 1, 0)},{'' if most is None else most - 1}}}"
        others = "" if most == 1 else f"({literal(self._syntax.comma)} {item}){count}"
        return f"({item} {others}){'' if fewest else '?'}"

    def _one_of(self, values: list[Any]) -> str:
        return " | ".join(
            self._lark.texts(text) for value in values for text in self._syntax.spellings(value)
        )

    def _any_of(self, schemas: list[Any]) -> str:
        return " | ".join(map(self.value, filter(self._has_values, schemas)))

    def _has_values(self, schema: Any) -> bool:
        return not problem_of(self_contained(schema, self._root))

    def _define(self, right_side: str, name: str = "") -> str:
        name = name or f"{self._prefix}_part_{len(self._rules)}"
        self._rules.append(f"{name}: {right_side}")
        return name


def _constraints(schema: Any) -> Schema:
    return {k: v for k, v in schema.items() if k not in _IGNORED} if isinstance(schema, dict) else {}


def _is_of(types: str | list[str], value: Any) -> bool:
    if isinstance(value, float) and not value.is_integer():  # `json_types` takes "integer" for "number"
        return "number" in types
    return json_types({"const": value}, {})[0] in json_types({"type": types}, {})


def _bounds(node: Schema, what: str) -> tuple[int, int | None]:
    most = node.get(f"max{what}")
    return int(node.get(f"min{what}", 0)), None if most is None else int(most)
