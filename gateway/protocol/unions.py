"""Types for the fields of a request that may have several forms."""

from collections.abc import Mapping
from functools import reduce
from operator import or_
from typing import Annotated, Any

from pydantic import Discriminator, Field, GetCoreSchemaHandler, Tag
from pydantic_core import CoreSchema, core_schema

from kvbaton.common.errors import excerpt, one_of

# Stops at the first bad item. Collecting a million errors would block the event loop, and so every request.
FAIL_FAST = Field(fail_fast=True)


class ByType:
    """`Annotated[A | B, ByType({"a": A, "b": B})]` picks an object's class by its "type", and refuses any
    other type by name. With `string` a plain string is taken too. `missing` is the default type."""

    def __init__(self, classes: Mapping[str, Any], string: bool = False, missing: str | None = None) -> None:
        self._classes, self._string, self._missing = classes, str if string else None, missing

    def __get_pydantic_core_schema__(self, _: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
        tags = {kind: f"<{kind.__name__}>" for kind in filter(None, (*self._classes.values(), self._string))}
        union = reduce(or_, (Annotated[kind, Tag(tag)] for kind, tag in tags.items()))

        def tag_of(value: Any) -> str:
            return tags[type(value) if type(value) in tags else self._classes[self._type_of(value)]]

        tagged = handler.generate_schema(Annotated[union, Discriminator(tag_of)])
        return core_schema.no_info_before_validator_function(self._check, tagged)

    def _type_of(self, value: Any) -> Any:
        return value.get("type") or self._missing if isinstance(value, dict) else type(value).__name__

    def _check(self, value: Any) -> Any:
        kind = self._type_of(value)
        if not (type(value) is self._string or (isinstance(value, dict) and str(kind) in self._classes)):
            raise ValueError(f"the type {excerpt(kind)} is not supported, only {one_of(self._classes)}")
        return value
