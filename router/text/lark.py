"""Writes the pieces of a grammar in llguidance's Lark syntax."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

# JSON whitespace is fixed. If it were flexible, a model that is unsure could write whitespace forever.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


@dataclass(frozen=True)
class Lark:
    added_ids: Mapping[str, int]

    def texts(self, *parts: str) -> str:
        """These texts in a row. Added tokens appear by id, as llguidance never matches their text."""
        return " ".join(f"<[{self.added_ids[p]}]>" if p in self.added_ids else literal(p) for p in parts if p)


def json_rule(schema: dict[str, Any]) -> str:
    return f"%json {json.dumps(schema | {'x-guidance': _SPACING})}"


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")
