"""Makes JSON schemas, as zod and pydantic write them, into ones that llguidance can enforce."""

import json
from collections import defaultdict
from collections.abc import Callable
from functools import cache, lru_cache, partial
from typing import Any
from urllib.parse import unquote

from llguidance import LLMatcher

from kvbaton.common.errors import KvbatonError
from kvbaton.common.grammars import cause_in
from kvbaton.router.text.lark import json_rule

Schema = dict[str, Any]
ANY_OBJECT, _NULL = {"type": "object"}, {"type": "null"}
ANNOTATIONS = {"title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly"}
ANNOTATIONS |= {
    "$comment",
    "$schema",
    "contentEncoding",
    "contentMediaType",
    "contentSchema",
    "discriminator",
}

# The keywords that hold schemas: one, a list of them, or an object of them.
_ONE = {"items", "additionalItems", "additionalProperties", "propertyNames", "not", "contains"}
_ONE |= {"if", "then", "else", "unevaluatedItems", "unevaluatedProperties"}
_LIST = {"allOf", "anyOf", "oneOf", "prefixItems", "items"}
_NAMED = {"properties", "patternProperties", "dependentSchemas", "$defs", "definitions"}
# The values with which a keyword constrains nothing.
_NO_OPS: dict[str, tuple[Any, ...]] = {
    "propertyNames": (True, {}, {"type": "string"}),
    "uniqueItems": (False,),
    "not": (False,),
    "minProperties": (0,),
    "unevaluatedItems": (True, {}),
    "unevaluatedProperties": (True, {}),
    "dependentRequired": ({},),
    "dependentSchemas": ({},),
    "dependencies": ({},),
}
_ZODS_EMAIL_LOOKAHEADS = r"^(?!\.)(?!.*\.\.)"  # the format rules out the same dots
_MAX_BOUND = 2**53 - 1  # a wider range is narrowed to this, which llguidance takes
_TYPES = {bool: "boolean", int: "number", float: "number", str: "string", list: "array", dict: "object"}


def enforceable(schema: Any, strict: bool, owner: str, param: str) -> Schema:
    """A schema that llguidance takes. If it cannot enforce a constraint, a strict schema is refused with
    the constraint's path, and any other loses that constraint. `owner` names the schema in the error."""
    if not isinstance(schema, dict):
        raise KvbatonError("A JSON schema must be an object.", param=param)
    if not problem_of(schema):
        return schema
    problem_of_text = cache(lambda text: problem_of(json.loads(text)))

    def refusal(what: str, cause: str) -> KvbatonError:
        fix = "Change the schema, or leave strict out." if param == "tools" else "Change the schema."
        return KvbatonError(f"{owner} has {what} that cannot be enforced: {cause}. {fix}", param=param)

    def check(node: Schema, path: str) -> Schema:
        for keyword in list(node):
            if cause := problem_of_text(json.dumps(_alone(keyword, node, simple))):
                if strict:
                    raise refusal(f"a constraint at {f'{path}/{keyword}'[-200:]}", cause)
                if keyword == "oneOf":
                    node["anyOf"] = node[keyword]
                del node[keyword]
        return node

    simple = _rewrite(schema, partial(_simplify, schema))
    checked = _rewrite(simple, check) if problem_of(simple) else simple
    if cause := problem_of(checked):
        if strict:
            raise refusal("constraints", cause)
        return ANY_OBJECT
    return dict(checked)


def problem_of(schema: Any) -> str:
    """llguidance's reason for refusing the schema, in one line. Empty if it takes it."""
    if not isinstance(schema, dict):
        return "no value fits it"
    is_error, messages = LLMatcher.validate_grammar_with_warnings(f"start: {json_rule(schema)}")
    cause = cause_in(messages[0]).rpartition("failed to compile JSON schema: ")[2] if is_error else ""
    return cause.partition(". Enable ")[0].rstrip(".")  # that would name an option of llguidance's


def _rewrite(node: Any, change: Callable[[Schema, str], Any], path: str = "#") -> Any:
    """Calls `change` on a copy of each schema in it, with that schema's path. Inner ones come first."""
    if not isinstance(node, dict):
        return node
    copy = dict(node)
    for keyword, value in node.items():
        here = f"{path}/{keyword}"
        if keyword in _LIST and isinstance(value, list):
            copy[keyword] = [_rewrite(each, change, f"{here}/{i}") for i, each in enumerate(value)]
        elif keyword in _NAMED and isinstance(value, dict):
            copy[keyword] = {name: _rewrite(each, change, f"{here}/{name}") for name, each in value.items()}
        elif keyword in _ONE:
            copy[keyword] = _rewrite(value, change, here)
    return change(copy, path)


def _simplify(root: Schema, node: Schema, _: str) -> Schema | bool:
    """A schema that takes no other values than this one, without the keywords that constrain nothing."""
    if node.get("not") in ({}, True):  # zod writes this for `undefined` and `never`
        return False
    match node:
        case {"anyOf": _}:
            pass
        # pydantic's tagged union. A tag with a default is not listed as required, but pydantic needs it.
        case {"oneOf": _, "discriminator": {"propertyName": str(tag)}} if "required" not in node:
            node |= {"anyOf": node.pop("oneOf"), "required": [tag]}
        case {"oneOf": list(options)} if _differ_in_a_tag(options, root):
            node["anyOf"] = node.pop("oneOf")
    if node.get("format") == "email" and isinstance(pattern := node.get("pattern"), str):
        node["pattern"] = pattern.replace(_ZODS_EMAIL_LOOKAHEADS, "^")
    for keyword in ("minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum"):
        sign, bound = -1 if "inimum" in keyword else 1, node.get(keyword)
        if isinstance(bound, int | float) and sign * bound > _MAX_BOUND:  # such as the range of an int64
            node[keyword] = sign * _MAX_BOUND
    unused = ANNOTATIONS | ({"then", "else"} if "if" not in node else set())
    if not _is_known_format(str(node.get("format", "date"))):
        unused |= {"format"}  # JSON Schema calls a format that a validator lacks an annotation
    return {k: v for k, v in node.items() if k not in unused and v not in _NO_OPS.get(k, ())}


@lru_cache(256)
def _is_known_format(name: str) -> bool:
    return not problem_of({"format": name})


def _differ_in_a_tag(options: list[Any], root: Schema) -> bool:
    """Whether they are objects with a required property that has another constant value in each."""
    values = defaultdict[str, list[Any]](list)
    for option in options:
        match resolve(option["$ref"], root) if isinstance(option, dict) and "$ref" in option else option:
            case {"type": "object", "properties": dict(properties), "required": list(required)}:
                for name, schema in properties.items():
                    match schema if name in required else None:
                        case {"const": value} | {"enum": [value]} if value not in values[name]:
                            values[name].append(value)
    return any(len(tags) == len(options) for tags in values.values())


def _alone(keyword: str, node: Schema, root: Schema) -> Schema:
    """A schema with only this keyword of the node, to find out whether llguidance supports it."""
    value = node[keyword]
    if keyword == "oneOf":  # it is supported if its options cannot overlap
        return {keyword: value} | {name: root[name] for name in ("$defs", "definitions") if name in root}
    if keyword in ("minProperties", "maxProperties"):  # these are supported only beside required properties
        named = dict.fromkeys(found, True) if isinstance(found := node.get("properties"), dict) else {}
        return {keyword: value, "properties": named, "required": node.get("required", [])}
    if keyword == "$ref":
        return {} if resolve(value, root) is not None else {keyword: value}
    if keyword in _LIST and isinstance(value, list):
        return {keyword: [True]}
    if keyword in _NAMED and isinstance(value, dict):
        return {keyword: dict.fromkeys(value, True)}
    return {keyword: {"type": "null"} if keyword in _ONE and isinstance(value, dict) else value}


def resolve(reference: Any, root: Any) -> Any:
    """The schema that a local `$ref` names, or None."""
    if not (isinstance(reference, str) and reference.startswith("#")):
        return None
    for step in unquote(reference).split("/")[1:]:
        steps = {str(i): item for i, item in enumerate(root)} if isinstance(root, list) else root
        root = steps.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(steps, dict) else None
    return root


def json_types(schema: Any, root: Schema, depth: int = 8) -> list[str]:
    """The types that a value may have, with "number" for integers too. Empty if they are not known."""
    match schema if depth else None:
        case {"type": str(one)}:
            types = [one]
        case {"type": list(several)}:
            types = list(map(str, several))
        case {"const": value}:
            types = [_TYPES.get(type(value), "null")]
        case {"enum": list(values)}:
            types = [_TYPES.get(type(value), "null") for value in values]
        case {"$ref": reference}:
            types = json_types(resolve(reference, root), root, depth - 1)
        case {"allOf": [only]}:
            types = json_types(only, root, depth - 1)
        case {"anyOf": list(options)} | {"oneOf": list(options)}:
            each = [json_types(o, root, depth // 2) for o in options if o not in (False, {"not": {}})]
            types = [name for names in each for name in names] if all(each) else []
        case _:
            types = []
    return sorted({"number" if name == "integer" else name for name in types})


def without_null(schema: Any) -> Any:
    """The other option of a schema that is that or null. Any other schema is returned itself."""
    match schema:
        case {"anyOf": [_, _] as options} if _NULL in options and schema.keys() <= {"anyOf", *ANNOTATIONS}:
            return options[options[0] == _NULL]
        case {"type": [only, "null"] | ["null", only]} if "enum" not in schema:
            return schema | {"type": only}
        case {"type": [only, "null"] | ["null", only], "enum": list(values)} if None in values and values[1:]:
            return schema | {"type": only, "enum": [value for value in values if value is not None]}
    return schema


def self_contained(part: Any, root: Schema) -> Schema:
    """A part of the root schema, with a copy of each schema that it refers to."""
    numbers: dict[str, int] = {}  # by reference
    waiting: list[str] = []

    def moved(node: Schema, _: str) -> Schema:
        if resolve(reference := node.get("$ref"), root) is not None and isinstance(reference, str):
            waiting.extend([reference] * (reference not in numbers))
            node["$ref"] = f"#/$defs/{numbers.setdefault(reference, len(numbers))}"
        return {k: v for k, v in node.items() if k not in ("$id", "$defs", "definitions", *ANNOTATIONS)}

    own, definitions = _rewrite(part, moved), {}
    while waiting:
        reference = waiting.pop()
        definitions[str(numbers[reference])] = _rewrite(resolve(reference, root), moved)
    return {"allOf": [own], "$defs": definitions}
