"""Encodes prompts and chats to token ids, and decodes token ids to text."""

from collections.abc import Callable, Sequence
from functools import lru_cache

import tokenizers

from kvbaton.common.errors import KvbatonError
from kvbaton.common.grammars import Grammars
from kvbaton.common.model_files import ModelFiles
from kvbaton.protos.v1.router_pb2 import Chat, GenerateRequest, TokenizeRequest, TokenReport
from kvbaton.protos.v1.types_pb2 import Score
from kvbaton.router.text import tokenizers_api
from kvbaton.router.text.chat_template import ChatTemplate, special_tokens
from kvbaton.router.text.conversation import messages_of, template_kwargs_of
from kvbaton.router.text.special_tokens import SpecialTokenEscaper
from kvbaton.router.text.tool_call_parser import THINK_END, THINK_START
from kvbaton.router.text.tools import TOOL_CALL_FORMATS, tools_of


class Tokenizer:
    def __init__(self, files: ModelFiles, max_model_len: int, chat_template: str | None = None) -> None:
        self.vocabulary, self.max_model_len = files.config.vocabulary, max_model_len
        try:
            text = (files.folder / "tokenizer.json").read_text("utf-8-sig")
            definition = tokenizers.Tokenizer.from_str(text)
            self._tokenizer = tokenizers_api.compiled(definition)
        except Exception as error:  # the library raises nothing narrower
            raise KvbatonError(f"{files.folder / 'tokenizer.json'} cannot be read: {error}") from None
        self._decode_one: Callable[[int], str] = lru_cache(1 << 14)(lambda id: self._tokenizer.decode([id]))
        self.template, self.grammars = ChatTemplate(files, chat_template), Grammars(files)
        added = tokenizers_api.added_tokens(self._tokenizer)
        self._escaper = SpecialTokenEscaper(definition, added)
        self.added_ids = {token.content: id for id, token in added.items()}
        self._special = {id for id, token in added.items() if token.special}
        # Special tokens that `decode` skips, but that the tool call parser must see.
        marker_texts = {
            THINK_START,
            THINK_END,
            *(part for f in TOOL_CALL_FORMATS.values() for part in (*f.opening, *f.closing)),
        }
        self.parser_markers = {
            id: added[id].content for id in self._special if added[id].content in marker_texts
        }
        special = special_tokens(files)
        self._bos: int | None = self._tokenizer.token_to_id(special.get("bos_token", ""))
        eos = self._tokenizer.token_to_id(special.get("eos_token", ""))
        self.eos_ids = frozenset(
            i for i in {*files.eos_ids(), eos} if i is not None and i < files.config.vocabulary
        )
        # Tokenizing takes about a hundred times a text's size in memory, so a huge text is refused first.
        self._max_characters = max(64 * max_model_len, 1 << 20)

    def encode(self, request: GenerateRequest | TokenizeRequest) -> list[int]:
        if isinstance(request, GenerateRequest) and request.HasField("tokens"):
            # Validation gives shorter ones a precise error.
            if len(request.tokens.ids) > 4 * self.max_model_len:
                raise self._too_long(f"{len(request.tokens.ids)}")
            return request.tokens.ids[:]
        if request.HasField("chat"):
            return self.encode_chat(request.chat)[0]
        ids = self.encode_text(request.text, not (isinstance(request, TokenizeRequest) and request.bare))
        return ids[1:] if ids[:2] == [self._bos, self._bos] else ids  # the text began with its own BOS

    def encode_chat(self, chat: Chat) -> tuple[list[int], bool]:
        """Also returns whether the prompt ends with <think>, so that the output begins with reasoning."""
        parts = [messages_of(chat), [tool.definition for tool in tools_of(chat)], template_kwargs_of(chat)]
        text = self.template.render(*self._escaper.escape(parts))
        if self._escaper.has_escapes(text) and len(text) <= self._max_characters:
            ids = self._escaper.encode(text)
        else:
            ids = self.encode_text(text)  # the template writes BOS and the other special tokens itself
        return ids, text.rstrip().endswith(THINK_START)

    def token_report(self, id: int, score: Score | None) -> TokenReport:
        def report_one(id: int, logprob: float | None) -> TokenReport:
            token_bytes = self.grammars.tokenizer.decode_bytes([id])
            return TokenReport(id=id, bytes=token_bytes, logprob=logprob, special=id in self._special)

        report = report_one(id, score.logprob if score else None)
        report.top.extend(map(report_one, score.top_ids, score.top_logprobs) if score else ())
        return report

    def decode(self, ids: Sequence[int], special: bool = False) -> str:
        if len(ids) == 1 and not special:  # streaming calls this for nearly every token
            return self._decode_one(ids[0])
        text: str = self._tokenizer.decode(ids, skip_special_tokens=not special)
        return text

    def encode_text(self, text: str, add_special_tokens: bool = False) -> list[int]:
        if len(text) > self._max_characters:
            raise self._too_long(f"{len(text)} characters")
        return tokenizers_api.encode(self._tokenizer, text, add_special_tokens)

    def _too_long(self, size: str) -> KvbatonError:
        limit = f"This model's maximum context length is {self.max_model_len} tokens"
        return KvbatonError(f"{limit}, and the prompt has {size}. Shorten the prompt.", param="prompt")
