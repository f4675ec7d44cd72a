"""Makes sure that a special token's text in a message, such as <|im_end|>, is tokenized as plain text.

1. Before the chat template runs, such text in the messages is replaced with a random placeholder.
2. Any special token in the rendered prompt is thus the template's own. It is replaced with a random alias.
3. The placeholders are turned back into their text.
4. The result is encoded by a copy of the tokenizer that knows the special tokens only by their aliases.
"""

import re
import secrets
from functools import cached_property
from typing import Any

from tokenizers import AddedToken, Tokenizer

from kvbaton.router.text import tokenizers_api


class SpecialTokenEscaper:
    def __init__(self, definition: Tokenizer, added: dict[int, AddedToken]) -> None:
        self._definition, self._added = definition, added
        self._ids = {token.content: id for id, token in self._added.items() if token.special}
        longest_first = sorted(self._ids, key=len, reverse=True)
        self.pattern = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
        self._placeholder, self._alias = (f"x{secrets.token_hex(16)}x" for _ in range(2))

    def escape(self, value: Any) -> Any:
        """Replaces special tokens with placeholders, in every string of a JSON value."""
        if isinstance(value, str):
            return self.pattern.sub(lambda match: f"{self._placeholder}{self._ids[match[0]]}x", value)
        if isinstance(value, dict):
            escaped = {self._escape_name(key): self.escape(item) for key, item in value.items()}
            return escaped | (
                {"name": self._escape_name(name)} if isinstance(name := value.get("name"), str) else {}
            )
        return list(map(self.escape, value)) if isinstance(value, list) else value

    def _escape_name(self, name: str) -> str:
        """A template may write ">" or "]" right after a key or a name, which could complete a special token.
        A placeholder without a number stands for no text, and keeps the two apart."""
        return str(self.escape(name)) + f"{self._placeholder}x" * ("<" in name or "[" in name)

    def has_escapes(self, rendered: str) -> bool:
        return self._placeholder in rendered

    def encode(self, rendered: str) -> list[int]:
        text = self.pattern.sub(lambda match: f"{self._alias}{self._ids[match[0]]}x", rendered)
        text = text.replace(f"{self._placeholder}x", "")
        text = re.sub(rf"{self._placeholder}(\d+)x", lambda match: self._added[int(match[1])].content, text)
        tokenizer, original_ids = self.alias_tokenizer
        return [original_ids.get(id, id) for id in tokenizers_api.encode(tokenizer, text)]

    @cached_property
    def alias_tokenizer(self) -> tuple[Tokenizer, dict[int, int]]:
        """The tokenizer that knows the aliases, and a map from its added tokens' ids to the real ones."""
        tokenizer = tokenizers_api.without_added_tokens(self._definition)
        names = {id: f"{self._alias}{id}x" if t.special else t.content for id, t in self._added.items()}
        tokenizer.add_tokens(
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
        tokenizer = tokenizers_api.compiled(tokenizer)
        return tokenizer, {
            new: id for id, name in names.items() if (new := tokenizer.token_to_id(name)) is not None
        }
