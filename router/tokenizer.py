"""Prompts to token ids, and token ids to text."""

from collections.abc import Callable, Sequence
from functools import lru_cache

import tokenizers

from kvbaton.common import limits
from kvbaton.common.errors import KvbatonError
from kvbaton.common.model_files import ModelFiles
from kvbaton.protos.v1.router_pb2 import GenerateRequest, TokenizeRequest
from kvbaton.router.chat_template import ChatTemplate, special_tokens


class Tokenizer:
    def __init__(self, files: ModelFiles, context: int) -> None:
        try:
            self._tokenizer = tokenizers.Tokenizer.from_str(
                (files.folder / "tokenizer.json").read_text("utf-8-sig")
            )
        except Exception as error:  # the library raises nothing narrower
            raise KvbatonError(f"{files.folder / 'tokenizer.json'} cannot be read: {error}") from None
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self._decode_one: Callable[[int], str] = lru_cache(1 << 14)(lambda id: self._tokenizer.decode([id]))
        self._template = ChatTemplate(files)
        special = special_tokens(files)
        self._bos: int | None = self._tokenizer.token_to_id(special.get("bos_token", ""))
        eos = self._tokenizer.token_to_id(special.get("eos_token", ""))
        self.eos_ids = frozenset(
            i for i in {*files.eos_ids(), eos} if i is not None and i < files.config.vocabulary
        )
        # Tokenizing takes about a hundred times a text's size in memory, so a hopeless one is not tried.
        self._context, self._most_characters = context, max(64 * context, 1 << 20)

    def encode(self, request: GenerateRequest | TokenizeRequest) -> list[int]:
        if isinstance(request, GenerateRequest) and request.HasField("tokens"):
            if len(request.tokens.ids) > 4 * self._context:  # nearer misses get a more exact message
                raise self._too_long(f"{len(request.tokens.ids)}")
            return request.tokens.ids[:]
        if len(request.chat.messages) > limits.MAX_MESSAGES:
            raise KvbatonError(f"Give at most {limits.MAX_MESSAGES} messages.", param="messages")
        if request.HasField("chat"):  # the template writes every special token itself
            return self._encode(self._template.render(request.chat.messages), add_special_tokens=False)
        ids = self._encode(request.text, add_special_tokens=True)
        return ids[1:] if ids[:2] == [self._bos, self._bos] else ids  # the text began with its own BOS

    def decode(self, ids: Sequence[int], special: bool = False) -> str:
        if len(ids) == 1 and not special:  # streaming asks this for nearly every token
            return self._decode_one(ids[0])
        text: str = self._tokenizer.decode(ids, skip_special_tokens=not special)
        return text

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        if len(text) > self._most_characters:
            raise self._too_long(f"{len(text)} characters")
        # Only the batch form releases the GIL.
        (encoding,) = self._tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        ids: list[int] = encoding.ids
        return ids

    def _too_long(self, size: str) -> KvbatonError:
        limit = f"This model's maximum context length is {self._context} tokens"
        return KvbatonError(f"{limit}, and the prompt has {size}. Shorten the prompt.", param="prompt")
