"""Sends streamed completions to one server and times their chunks."""

import asyncio
import random
import secrets
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any

import aiohttp
from pydantic_core import from_json

from kvbaton.common.errors import Code, KvbatonError
from kvbaton.common.request_log import PHASES

TOKEN_IDS = range(16, 256)  # ids that exist in every vocabulary
READ_TIMEOUT_SECONDS = 900  # on a slow machine, a late request may wait several TTFT targets of over a minute

Messages = Sequence[Mapping[str, str]]


def random_prompt(tokens: int, rng: random.Random | None = None) -> list[int]:
    """Unseeded without `rng`, so that a run never hits an earlier run's prompts in the prefix cache."""
    return (rng or random).choices(TOKEN_IDS, k=tokens)


def message(role: str, content: str) -> dict[str, str]:
    return {"role": role, "content": content}


def new_reference() -> str:
    """Digits, so that every reference takes about as many tokens."""
    return f"{secrets.randbelow(10**8):08}"


@dataclass(frozen=True)
class Timing:
    sent_at: float
    chunk_times: list[float]  # when each streamed chunk arrived
    tokens: int
    cached_tokens: int
    phases: Mapping[str, float] = field(default_factory=dict)  # ms in each phase, if the server reports them
    token_ids: list[int] = field(default_factory=list)  # if they were asked for
    prompt_tokens: int = 0
    content: str = ""  # of a chat's first choice, without its reasoning
    reports_cache: bool = False  # whether the server gave cached_tokens

    @property
    def seconds(self) -> float:
        return self.chunk_times[-1] - self.sent_at

    @property
    def ttft(self) -> float:
        return self.chunk_times[0] - self.sent_at

    @property
    def tpot(self) -> float:
        return (self.chunk_times[-1] - self.chunk_times[0]) / max(self.tokens - 1, 1)

    @property
    def max_gap(self) -> float:
        return max((later - earlier for earlier, later in pairwise(self.chunk_times)), default=0.0)


def open_session(api_key: str | None = None) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        # A connection for each request: a server may close an idle one just as it is reused.
        connector=aiohttp.TCPConnector(limit=0, force_close=True),
        timeout=aiohttp.ClientTimeout(sock_connect=10, sock_read=READ_TIMEOUT_SECONDS),
        headers={"Authorization": f"Bearer {api_key}"} if api_key else None,
    )


class CompletionsClient:
    def __init__(
        self,
        session: aiohttp.ClientSession,
        url: str,
        model: str | None,
        turn: Callable[[], AbstractAsyncContextManager[object]] = nullcontext,
    ) -> None:
        """Inside `turn`, no other server is being measured."""
        self.turn = turn
        self.url, self._session, self._model = url, session, model
        self.attainment: dict[float, float] = {}  # request rate -> share of requests that met their targets
        self._api = f"{url if '://' in url else f'http://{url}'}".rstrip("/").removesuffix("/v1") + "/v1"
        self.begin_run()

    def begin_run(self, reference: str | None = None) -> None:
        """Later requests get a new cache_salt, so they gain neither KV nor drafts from earlier ones.
        Runs on different servers send the same prompts if they have the same `reference`."""
        self._salt, self._reference = secrets.token_hex(8), reference or new_reference()

    def with_reference(self, text: str) -> str:
        """No earlier run has then cached it, even on a server that ignores cache_salt."""
        return f"Reference {self._reference}. {text}"

    async def find_model(self) -> str:
        if self._model is None:
            self._model = str((await self._first_model())["id"])
        return self._model

    async def is_llama_cpp(self) -> bool:
        return (await self._first_model()).get("owned_by") == "llamacpp"

    async def complete(self, prompt: list[int], tokens: int, n: int = 1, **options: object) -> Timing:
        body = {"prompt": prompt, "max_tokens": tokens, "n": n, "ignore_eos": True, **options}
        timing = await self._stream("completions", {"temperature": 1, "top_k": 40} | body)
        if timing.tokens != tokens * n:
            raise KvbatonError(
                f"{self.url} made {timing.tokens} tokens, not {tokens * n}. It must honour ignore_eos."
            )
        return replace(timing, tokens=tokens)

    async def complete_after(self, seconds: float, prompt: list[int], tokens: int) -> Timing:
        await asyncio.sleep(seconds)
        return await self.complete(prompt, tokens)

    async def chat(self, messages: Messages, **options: object) -> Timing:
        timing = await self._stream("chat/completions", {"messages": messages, **options})
        if not timing.prompt_tokens:  # chunks cannot be counted instead, as one may hold several tokens
            raise KvbatonError(f"{self.url} reported no usage. It must honour stream_options.include_usage.")
        return timing

    async def history_tokens(self, messages: Messages) -> int | None:
        """Up to the end of the last message. None unless the server has vLLM's /tokenize."""
        body = {"model": await self.find_model(), "messages": messages, "add_generation_prompt": False}
        with suppress(KvbatonError, KeyError):
            async with self._request("POST", "../tokenize", body) as response:
                return int((await response.json())["count"])
        return None

    async def status(self) -> dict[str, Any]:
        async with self._request("GET", "../status", None) as response:
            return dict(await response.json())

    async def group_totals(self) -> Counter[str]:
        """Each count in a kvbaton mesh's status, summed over its groups. Empty for other servers."""
        totals = Counter[str]()
        with suppress(KvbatonError):
            for group in (await self.status()).get("groups", []):
                totals.update({name: count for name, count in group.items() if isinstance(count, int)})
        return totals

    async def _first_model(self) -> dict[str, Any]:
        async with self._request("GET", "models", None) as response:
            return dict((await response.json())["data"][0])

    async def _stream(self, route: str, options: Mapping[str, object]) -> Timing:
        body = {"model": await self.find_model(), "cache_salt": self._salt, **options}
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        usage: dict[str, Any] = {}
        server_timings: dict[str, float] = {}
        sent, chunks, token_ids, content = time.perf_counter(), [], list[int](), ""
        indexes, has_logprobs = set[int](), False
        async with self._request("POST", route, body) as response:
            async for line in response.content:
                now, data = time.perf_counter(), line.removeprefix(b"data:").strip()
                if not line.startswith(b"data:") or data == b"[DONE]":
                    continue
                chunk = from_json(data)
                if "error" in chunk:
                    raise KvbatonError(f"{self.url} broke off: {chunk['error']}", Code.UNAVAILABLE)
                if chunk.get("choices"):
                    chunks.append(now)
                for choice in chunk.get("choices") or []:
                    indexes.add(index := choice.get("index", 0))
                    has_logprobs |= bool(choice.get("logprobs"))
                    if index == 0:
                        token_ids += choice.get("token_ids") or []
                        content += (choice.get("delta") or {}).get("content") or ""
                usage, server_timings = chunk.get("usage") or usage, chunk.get("timings") or server_timings
        if not chunks:
            raise KvbatonError(f"{self.url} made no tokens.")
        if len(indexes) != (n := options.get("n", 1)):
            raise KvbatonError(f"{self.url} made {len(indexes)} of {n} choices. It must honour n.")
        if options.get("logprobs") and not has_logprobs:
            raise KvbatonError(f"{self.url} gave no logprobs, though it was asked for them.")
        cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens")
        phases = (
            {phase: server_timings.get(f"{phase}_ms", 0) for phase in PHASES}
            if "queue_ms" in server_timings
            else {}
        )
        tokens, prompt_tokens = usage.get("completion_tokens", len(chunks)), usage.get("prompt_tokens", 0)
        return Timing(
            sent, chunks, tokens, cached or 0, phases, token_ids, prompt_tokens, content, cached is not None
        )

    @asynccontextmanager
    async def _request(self, method: str, route: str, body: object) -> AsyncIterator[aiohttp.ClientResponse]:
        try:
            async with self._session.request(method, f"{self._api}/{route}", json=body) as response:
                if not response.ok:
                    code = Code.UNAVAILABLE if response.status in (429, 503) else Code.INVALID_ARGUMENT
                    raise KvbatonError(
                        f"{self.url} answered {response.status}: {(await response.text())[:500]}", code
                    )
                yield response
        except (aiohttp.ClientError, TimeoutError) as error:
            cause = str(error) or "timed out"
            message = f"No answer from {self.url}: {cause}. Start the server, or give its --url."
            raise KvbatonError(message, Code.UNAVAILABLE) from None
