"""Encodes prompts and chats to token ids, and decodes token ids to text."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple, Self

import tokenizers

from kvbaton.common.errors import KvbatonError
from kvbaton.common.grammars import Grammars, Vocabulary
from kvbaton.common.model.files import ModelFiles
from kvbaton.common.model.template_files import Templates, read_templates
from kvbaton.common.model.tokenizer_files import adds_bos, special_tokens
from kvbaton.protos.v1.router_pb2 import Chat, GenerateRequest, TokenizeRequest, TokenReport
from kvbaton.protos.v1.types_pb2 import Score
from kvbaton.router.text import tokenizers_api
from kvbaton.router.text.chat_template import ChatTemplate
from kvbaton.router.text.conversation import messages_of, template_kwargs_of
from kvbaton.router.text.detokenizer import StopStrings
from kvbaton.router.text.reasoning import Reasoning, ReasoningRules, call_parser_beside
from kvbaton.router.text.special_tokens import SpecialTokenEscaper
from kvbaton.router.text.tools import forbids_calls, tools_of

_PROMPT_END = 32  # tokens


@dataclass(frozen=True)
class TokenizerSpec:
    """All that a `Tokenizer` is built from, so that the sandbox can build an equal one."""

    vocabulary: Vocabulary
    templates: Templates
    special_tokens: dict[str, str]
    adds_bos: bool | None  # None leaves it to tokenizer.json
    max_model_len: int
    has_state: bool = False  # the model has recurrent layers
    tool_call_parser: str = "auto"
    reasoning_parser: str = "auto"
    template_kwargs: dict[str, Any] = field(default_factory=dict)  # defaults for every chat


class EncodedChat(NamedTuple):
    ids: list[int]
    reasoning: Reasoning
    generation_prompt_tokens: int  # as in AnswerFormat


class Tokenizer:
    @classmethod
    def open(
        cls, files: ModelFiles, max_model_len: int, chat_template: str | None = None, **chat_settings: Any
    ) -> Self:
        """`chat_settings` are the optional fields of `TokenizerSpec`."""
        read = Vocabulary.read(files), read_templates(files, chat_template), special_tokens(files)
        return cls(
            TokenizerSpec(
                *read, adds_bos(files), max_model_len, bool(files.config.cache.state), **chat_settings
            )
        )

    @classmethod
    def preloaded(cls, spec: TokenizerSpec) -> Self:
        """For a fork server, so that no worker has to build the parts that are built at first use."""
        tokenizers_api.use_one_thread()
        (tokenizer := cls(spec)).grammars.preload()
        _ = tokenizer._escaper.alias_tokenizer
        return tokenizer

    def __init__(self, spec: TokenizerSpec) -> None:
        self.spec, self.vocabulary, self.max_model_len = spec, spec.vocabulary.size, spec.max_model_len
        try:
            definition = tokenizers.Tokenizer.from_str(spec.vocabulary.tokenizer_json.decode("utf-8-sig"))
            self._tokenizer = tokenizers_api.compiled(definition)
        except Exception as error:  # the library raises nothing narrower
            raise KvbatonError(f"The model's tokenizer.json cannot be read: {error}") from None
        self._decode_one: Callable[[int], str] = lru_cache(1 << 14)(lambda id: self._tokenizer.decode([id]))
        call_parser = call_parser_beside(spec.reasoning_parser, spec.tool_call_parser)
        self.template = ChatTemplate(
            spec.templates.default, spec.special_tokens, spec.templates.tool_use, call_parser
        )
        self.reasoning = ReasoningRules(
            "".join(spec.templates), spec.reasoning_parser, self.template.tool_call_format
        )
        self.grammars = Grammars(spec.vocabulary)
        added = tokenizers_api.added_tokens(self._tokenizer)
        self._escaper = SpecialTokenEscaper(definition, added)
        self.added_ids = {token.content: id for id, token in added.items()}
        self._special = {id for id, token in added.items() if token.special}
        # The added tokens that llguidance never matches as text.
        self.grammar_ids = {
            text: id
            for text, id in self.added_ids.items()
            if id in self._special or (text.startswith("<") and text.endswith(">"))
        }
        bos = self._tokenizer.token_to_id(spec.special_tokens.get("bos_token", ""))
        self._bos: list[int] = [] if bos is None else [bos]
        self._file_adds_bos = tokenizers_api.encode(self._tokenizer, "", True)[:1] == [bos]
        self._adds_bos = self._file_adds_bos if spec.adds_bos is None else spec.adds_bos
        self.eos_ids = spec.vocabulary.eos_ids
        # Tokenizing takes about a hundred times a text's size in memory, so a huge text is refused first.
        self._max_characters = max(64 * self.max_model_len, 1 << 20)

    def check_size(self, request: GenerateRequest | TokenizeRequest) -> None:
        """Refuses a prompt that is far too long, before any work on it. Others get a precise error later."""
        if isinstance(request, GenerateRequest) and len(request.tokens.ids) > 4 * self.max_model_len:
            raise self._too_long(f"{len(request.tokens.ids)}")
        if (size := len(request.text)) > self._max_characters:
            raise self._too_long(f"{size} characters")
        # Escaping and rendering make a chat longer. The margin is for the parts that a template leaves out.
        if (size := request.chat.ByteSize()) > 4 * self._max_characters:
            raise self._too_long(f"{size} bytes")

    def encode(self, request: GenerateRequest | TokenizeRequest) -> list[int]:
        if isinstance(request, GenerateRequest) and request.HasField("tokens"):
            return request.tokens.ids[:]
        if request.HasField("chat"):
            return self.encode_chat(request.chat).ids
        if request.bare:
            return self.encode_text(request.text)
        ids = self.encode_text(request.text, True)[self._file_adds_bos :]
        return self._bos + ids if self._adds_bos and ids[:1] != self._bos else ids  # it may have its own

    def prompt_text(self, ids: list[int]) -> str:
        """The text that a prompt's tokens most likely came from."""
        return self.decode(ids[self._adds_bos and ids[:1] == self._bos :], special=True)

    def prompt_end(self, ids: Sequence[int]) -> str:
        """Enough of a prompt's text to show a start tag of reasoning at its end, and any whitespace."""
        return self.decode(ids[-_PROMPT_END:], special=True)

    def special_markers(self, texts: Iterable[str]) -> dict[int, str]:
        """Those of the texts that `decode` skips, by id. An end-of-sequence token is not among them."""
        found = ((self.added_ids.get(text, -1), text) for text in texts)
        return {id: text for id, text in found if id in self._special and id not in self.eos_ids}

    def stop_strings(self, stops: Sequence[str]) -> StopStrings:
        return StopStrings(stops, self._escaper.pattern, self.added_ids)

    def encode_chat(self, chat: Chat) -> EncodedChat:
        continues = chat.continue_final_message
        starts_turn = chat.add_generation_prompt if chat.HasField("add_generation_prompt") else not continues
        if continues and starts_turn:
            message = "continue_final_message and add_generation_prompt exclude each other. Set one to false."
            raise KvbatonError(message, param="continue_final_message")
        tools = [tool.definition for tool in tools_of(chat) if not forbids_calls(chat)]
        variables = (
            self.spec.template_kwargs | template_kwargs_of(chat) | {"add_generation_prompt": starts_turn}
        )
        render = self.template.render_open_ended if continues else self.template.render
        messages, escaped_tools, escaped = self._escaper.escape([messages_of(chat), tools, variables])
        text = render(messages, escaped_tools, escaped)
        if self._escaper.has_escapes(text) and len(text) <= self._max_characters:
            ids = self._escaper.encode(text)
        else:
            ids = self.encode_text(text)  # the template writes BOS and the other special tokens itself
        reasoning = self.reasoning.after(text, chat.messages[-1].content if continues else None, variables)
        ending = self.template.generation_prompt(escaped) if self.spec.has_state and starts_turn else ""
        return EncodedChat(ids, reasoning, len(self.encode_text(ending)) if ending else 0)

    def token_report(self, id: int, score: Score | None) -> TokenReport:
        def report_one(id: int, logprob: float | None) -> TokenReport:
            token_bytes = self.grammars.tokenizer.decode_bytes([id])
            return TokenReport(id=id, bytes=token_bytes, logprob=logprob, special=id in self._special)

        report = report_one(id, None if score is None or math.isnan(score.logprob) else score.logprob)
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
