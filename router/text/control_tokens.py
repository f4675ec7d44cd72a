"""Keeps a control token that a message spells out, such as <|im_end|>, from acting as one.

Such spellings are hidden while the template runs. What the template writes itself is then given to
a tokenizer that knows the control tokens only by secret names.
"""

import re
import secrets
from functools import cached_property
from typing import Any

from tokenizers import AddedToken, Tokenizer

from kvbaton.router.text import tokenizers_api


class ControlTokens:
    def __init__(self, definition: Tokenizer, added: dict[int, AddedToken]) -> None:
        self._definition, self._added = definition, added
        self._ids = {token.content: id for id, token in self._added.items() if token.special}
        longest_first = sorted(self._ids, key=len, reverse=True)
        self._spelled = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
        self._mask, self._name = (f"x{secrets.token_hex(16)}x" for _ in range(2))

    def hide(self, value: Any) -> Any:
        """In every string of a JSON value."""
        if isinstance(value, str):
            return self._spelled.sub(lambda found: f"{self._mask}{self._ids[found[0]]}x", value)
        if isinstance(value, dict):
            return {self.hide(key): self.hide(item) for key, item in value.items()}
        return list(map(self.hide, value)) if isinstance(value, list) else value

    def hidden_in(self, rendered: str) -> bool:
        return self._mask in rendered

    def encode(self, rendered: str) -> list[int]:
        text = self._spelled.sub(lambda found: f"{self._name}{self._ids[found[0]]}x", rendered)
        text = re.sub(rf"{self._mask}(\d+)x", lambda found: self._added[int(found[1])].content, text)
        tokenizer, true_ids = self._by_secret_names
        return [true_ids.get(id, id) for id in tokenizers_api.encode(tokenizer, text)]

    @cached_property
    def _by_secret_names(self) -> tuple[Tokenizer, dict[int, int]]:
        twin = tokenizers_api.without_added_tokens(self._definition)
        names = {id: f"{self._name}{id}x" if t.special else t.content for id, t in self._added.items()}
        twin.add_tokens(
            [
                AddedToken(
                    names[id],
                    single_word=t.single_word,
                    lstrip=t.lstrip,
                    rstrip=t.rstrip,
                    normalized=t.normalized,
                )
                for id, t in self._added.items()
            ]
        )
        twin = tokenizers_api.compiled(twin)
        return twin, {new: id for id, name in names.items() if (new := twin.token_to_id(name)) is not None}
