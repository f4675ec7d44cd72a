"""The base class of every object in a request's body, with the rule for its fields.

A field that another API or server defines is implemented, or is known to have no effect on the answer,
or is refused by name. Any other is ignored and reported, unless it looks like a misspelling.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from difflib import get_close_matches
from functools import cache
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, ValidationError, ValidationInfo, model_validator
from pydantic_core import from_json

from kvbaton.common import limits
from kvbaton.common.errors import KvbatonError, excerpt, first_validation_error

Json = dict[str, Any]
JsonView = Mapping[str, Any]  # a JSON object that is only read. It may be one of the types of schemas.py.
Unsupported = dict[str, tuple[object, ...]]
NEAR_MISS = 0.85  # difflib's ratio; top_x is not that near to top_p, and max_token is to max_tokens
NEAR_MISS_OF_SIX = 0.83  # for six letters, of which one is wrong or two are swapped, as in strikt
MAX_NAME_LENGTH = 80


def unsupported(names: str, *no_ops: object) -> Unsupported:
    return dict.fromkeys(names.split(), no_ops)


@dataclass
class UnknownFields:
    """Those of one body."""

    ignored: set[str] = field(default_factory=set)
    # By class and name: the real field that it resembles, if any.
    _meant: dict[tuple[type, str], str | None] = field(default_factory=dict)

    def meant_by(self, owner: type["RequestModel"], name: str) -> str | None:
        if (key := (owner, name)) not in self._meant:
            if len(self._meant) >= limits.MAX_FIELDS:
                raise ValueError(f"a body may have at most {limits.MAX_FIELDS} different unknown fields")
            known = {_spelling(real): real for real in (*owner.unsupported_defaults, *owner.field_names())}
            given = _spelling(name[:MAX_NAME_LENGTH])
            found = get_close_matches(given, known, 1, NEAR_MISS_OF_SIX if len(given) == 6 else NEAR_MISS)
            self._meant[key] = known[found[0]] if found else None
        return self._meant[key]

    def near_miss(self, name: str) -> str | None:
        return next((meant for (_, given), meant in self._meant.items() if given == name and meant), None)


def _spelling(name: str) -> str:
    return name.lower().replace("_", "").replace("-", "")


def _describe_other_fields(schema: Json, model: type["RequestModel"]) -> None:
    schema.pop("additionalProperties", None)
    schema["properties"] |= {name: {"description": "Has no effect."} for name in sorted(model.no_effect)}


class RequestModel(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, json_schema_extra=_describe_other_fields)

    no_effect: ClassVar[set[str]] = set()  # fields that are accepted with any value
    # Unsupported fields, each with the no-op values that are accepted because clients send them by default.
    unsupported_defaults: ClassVar[Unsupported] = {}

    @classmethod
    @cache
    def field_names(cls) -> frozenset[str]:
        return frozenset(info.alias or name for name, info in cls.model_fields.items())

    @model_validator(mode="before")
    @classmethod
    def _apply_field_rule(cls, given: Any, info: ValidationInfo) -> Any:
        """Drops what is accepted without effect. pydantic then refuses each unknown field that is left."""
        if not isinstance(given, dict):
            return given
        if len(given) > limits.MAX_FIELDS:
            raise ValueError(f"an object may have at most {limits.MAX_FIELDS} fields")
        unknown, kept, implemented = info.context or UnknownFields(), {}, cls.field_names()
        for name, value in given.items():
            no_ops = None if name in implemented else cls.unsupported_defaults.get(name)
            if value is None or name in cls.no_effect or (no_ops and any(_same(value, n) for n in no_ops)):
                continue
            if name in implemented or no_ops is not None:
                is_whole = isinstance(value, float) and value.is_integer() and abs(value) < 2**63
                kept[name] = int(value) if is_whole else value  # some languages write 6 as 6.0
            elif unknown.meant_by(cls, name):
                kept[name] = value
            else:
                unknown.ignored.add(name[:MAX_NAME_LENGTH])
        return kept

    @classmethod
    def parse(cls, body: bytes, unknown: UnknownFields) -> Self:
        # Parsing blocks the event loop, for longer the more values there are. Punctuation bounds their count.
        for characters, limit in limits.MAX_PUNCTUATION.items():
            if sum(map(body.count, characters.encode())) > limit:
                raise KvbatonError(
                    f"The body has more than {limit:,} of the characters {characters} in it. Send less."
                )
        try:
            given = from_json(body.removeprefix(b"\xef\xbb\xbf"), allow_inf_nan=False)
        except ValueError as error:
            raise KvbatonError(f"The body is not valid JSON: {error}.") from None
        if not isinstance(given, dict):
            raise KvbatonError("The body must be a JSON object.")
        try:
            return cls.model_validate(given, context=unknown)
        except ValidationError as error:
            raise _refusal(error, unknown) from None


def _same(value: object, other: object) -> bool:
    return value == other and isinstance(value, bool) == isinstance(other, bool)


def _refusal(error: ValidationError, unknown: UnknownFields) -> KvbatonError:
    problems = error.errors(include_input=False)
    # A misspelt field comes first, since it may be why another is missing.
    if extra := next((p["loc"] for p in problems if p["type"] == "extra_forbidden"), None):
        path, meant = _path(".".join(map(str, extra))), unknown.near_miss(str(extra[-1]))
        problem = f"is not a field. Did you mean {meant}?" if meant else "is not supported. Leave it out."
        return KvbatonError(f"{excerpt(path)} {problem}", param=path)
    location, problem = first_validation_error(error)
    return KvbatonError(f"{_path(location)}: {problem[:300]}.", param=_path(location))


def _path(location: str) -> str:
    """pydantic puts the tag of a union's member into a location. `ByType` writes its tags as <tag>."""
    steps = (step for step in location.split(".") if not step.startswith("<"))
    return ".".join(steps)[:MAX_NAME_LENGTH]
