"""Tokenizes and validates a request, in the sandbox unless that is sure to be quick and safe."""

from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import NamedTuple, TypeVar

from kvbaton.common.errors import Code, KvbatonError
from kvbaton.common.sandbox.pool import Sandbox, TooCostly
from kvbaton.protos.v1.router_pb2 import AnswerFormat, GenerateRequest, TokenizeRequest, TokenizeResponse
from kvbaton.protos.v1.types_pb2 import Sampling
from kvbaton.router.requests.validation import validate
from kvbaton.router.text.input_processor import process_input
from kvbaton.router.text.tokenizer import Tokenizer

T = TypeVar("T")
SMALL_BYTES, SMALL_TOKEN_ID_BYTES, LARGE_BYTES = 2 << 10, 32 << 10, 128 << 10
MAX_LARGE_WAITING = 16  # for each tenant; each may hold 32 MiB


class LengthLimits(NamedTuple):
    max_model_len: int
    of_groups: frozenset[int] = frozenset()  # the max_model_len of each decode group
    num_received: int = 0  # the most output tokens that a choice already has


class Prepared(NamedTuple):
    prompt: list[int]
    sampling: Sampling  # validated
    format: AnswerFormat | None  # None unless the prompt is a chat
    adapter: str = ""
    echo: str | None = None  # the prompt as it was written, if the request asks for it


class Preparer:
    def __init__(self, tokenizer: Tokenizer, sandbox: Sandbox[Tokenizer]) -> None:
        self._tokenizer, self._sandbox = tokenizer, sandbox
        self._large_waiting: Counter[str] = Counter()

    async def prepare(self, tenant: str, call: GenerateRequest, limits: LengthLimits) -> Prepared:
        constraint = call.sampling.WhichOneof("constraint")
        return await self._run(tenant, call, constraint, partial(_prepare, call=call, limits=limits))

    async def tokenize(self, tenant: str, call: TokenizeRequest) -> TokenizeResponse:
        return await self._run(tenant, call, None, partial(_tokenize, call=call))

    async def _run(
        self,
        tenant: str,
        call: GenerateRequest | TokenizeRequest,
        constraint: str | None,
        work: Callable[[Tokenizer], T],
    ) -> T:
        self._tokenizer.check_size(call)
        size, costly_field = call.ByteSize(), constraint or ("tools" if call.chat.tools else None)
        small = SMALL_TOKEN_ID_BYTES if call.WhichOneof("prompt") == "tokens" else SMALL_BYTES
        if size <= small and not costly_field and not call.chat.template_kwargs:
            return work(self._tokenizer)
        if (large := size > LARGE_BYTES) and self._large_waiting[tenant] >= MAX_LARGE_WAITING:
            message = "Too many huge prompts are waiting. Try again shortly."
            raise KvbatonError(message, Code.RESOURCE_EXHAUSTED)
        self._large_waiting[tenant] += large
        try:
            return await self._sandbox.run(tenant, work)
        except TooCostly as error:
            raise KvbatonError(error.message, param=costly_field or "prompt") from None
        finally:
            self._large_waiting[tenant] -= large


def _prepare(tokenizer: Tokenizer, call: GenerateRequest, limits: LengthLimits) -> Prepared:
    prompt, given, format = process_input(call, tokenizer)
    max_model_len = limits.max_model_len
    if call.fit_max_tokens and given.max_tokens > max_model_len - len(prompt):
        given.max_tokens = max_model_len - len(prompt)
    if not given.HasField("max_tokens"):
        # If the default filled the largest KV pool, all such requests would have to go to that group.
        needed = len(prompt) + max(len(prompt), limits.num_received)
        max_model_len = min([max_model_len, *(limit for limit in limits.of_groups if limit >= needed)])
    eos = tokenizer.eos_ids
    if given.grammar and not eos:  # a grammar must end somehow, so llguidance has picked a token
        eos = frozenset([tokenizer.grammars.tokenizer.eos_token])
    sampling = validate(prompt, given, vocabulary=tokenizer.vocabulary, max_model_len=max_model_len, eos=eos)
    if sampling.grammar:
        try:
            tokenizer.grammars.begin(sampling.grammar)
        except KvbatonError as error:
            param = call.sampling.WhichOneof("constraint") or "tools"
            raise KvbatonError(error.message, param=param) from None
    if not sampling.echo:
        return Prepared(prompt, sampling, format)
    return Prepared(prompt, sampling, format, echo=_echo(tokenizer, call, prompt))


def _echo(tokenizer: Tokenizer, call: GenerateRequest, prompt: list[int]) -> str:
    """A text's tokens would not give it back exactly: they may have a BOS, or be of a normalized form."""
    return call.text if call.HasField("text") else tokenizer.decode(prompt, special=True)


def _tokenize(tokenizer: Tokenizer, call: TokenizeRequest) -> TokenizeResponse:
    return TokenizeResponse(token_ids=tokenizer.encode(call))
