"""Writes the pieces of a grammar in llguidance's Lark syntax."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

# JSON whitespace is fixed. If it were flexible, a model that is unsure could write whitespace forever.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
ANY_TEXT = "/(?s:.*)/"


@dataclass(frozen=True)
class Lark:
    token_ids: Mapping[str, int]  # the added tokens that llguidance matches only by id, and never as text
    inner_markers: Sequence[str] = ()  # those that are also looked for inside a longer text

    def texts(self, *parts: str) -> str:
        """These texts in a row."""
        pieces = (piece for part in parts for piece in self._pieces(part))
        return " ".join(f"<[{self.token_ids[p]}]>" if p in self.token_ids else literal(p) for p in pieces)

    def text_until(self, rule: str, marker: str, text: str = ANY_TEXT) -> str:
        """Defines `rule` as a match of the terminal `text`, up to the first marker, and that marker."""
        pieces, terminal = self._pieces(marker), f"{rule.upper()}_TEXT"
        if not self.token_ids.keys() & pieces:  # a lazy rule ends at its first match
            body = text if text == ANY_TEXT else without(marker, text=text)
            return f"{rule}[lazy]: {terminal} {literal(marker)}\n{terminal}: {body}"
        # A terminal is greedy, so it has to include the text before the marker's first token.
        start = "" if pieces[0] in self.token_ids else literal(pieces.pop(0))
        return f"{rule}: {terminal} {self.texts(*pieces)}\n{terminal}: ({without(marker, text=text)}) {start}"

    def _pieces(self, text: str) -> list[str]:
        tokens = "|".join(re.escape(marker) for marker in self.inner_markers if marker in self.token_ids)
        is_whole = not tokens or text in self.token_ids
        return [piece for piece in ([text] if is_whole else re.split(f"({tokens})", text)) if piece]


def without(*markers: str, text: str = ANY_TEXT) -> str:
    """A terminal for the matches of `text` that contain none of the markers."""
    return f"{text} & ~({ANY_TEXT} ({' | '.join(map(literal, markers))}) {ANY_TEXT})"


def json_rule(schema: dict[str, Any]) -> str:
    return f"%json {json.dumps(schema | {'x-guidance': _SPACING})}"


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")
