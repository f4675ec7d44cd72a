"""Writes the reply to a completion or chat request, which may have many prompts and choices."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable

from pydantic_core import to_json
from starlette.types import Send

from kvbaton.client.messages import Choice, Event
from kvbaton.common import limits
from kvbaton.common.errors import KvbatonError, too_many_logprobs
from kvbaton.common.pacing import take_turn
from kvbaton.gateway.protocol.logprobs import EncodedLogprobs, LogprobsEncoder
from kvbaton.gateway.protocol.objects import StreamOptions
from kvbaton.gateway.protocol.responses import CompletionFormatter, error_body, usage_and_timings, usage_of
from kvbaton.gateway.serving.generation import Generation, GenerationResponse, Stream, write_part
from kvbaton.protos.v1 import router_pb2 as pb

# Takes a choice's index in the response, an event of it, and the event's logprobs if those were asked for.
_Handler = Callable[[int, Event, EncodedLogprobs | None], Awaitable[None]]
_DONE = b"data: [DONE]\n\n"
CHOICES_PER_TURN = 256


class CompletionResponse(GenerationResponse):
    def __init__(
        self, generation: Generation, formatter: CompletionFormatter, stream_options: StreamOptions
    ) -> None:
        super().__init__(generation)
        self._formatter, self._stream_options = formatter, stream_options
        self._final_events: list[Event] = []  # of each prompt

    async def _read(self, streams: list[Stream], handle: _Handler) -> None:
        async def read_one(first_choice: int, first: pb.Event, messages: AsyncGenerator[pb.Event]) -> None:
            encoder = LogprobsEncoder(self._formatter.logprobs, keep_special) if with_logprobs else None
            async for message in messages:
                event, logprobs = Event.of(message, first, with_tokens=False), None
                if encoder:
                    async with encoding:
                        logprobs = await encoder.encode(message)
                await handle(first_choice + event.choice, event, logprobs)
                if event.usage:
                    self._final_events.append(event)

        with_logprobs = self._options.get("logprobs")
        keep_special = self._options.get("skip_special_tokens") is False
        encoding = asyncio.Lock()  # so that many prompts get no more turns on the event loop than one
        async with asyncio.TaskGroup() as tasks:
            for index, stream in enumerate(streams):
                tasks.create_task(read_one(index * self._n, *stream))

    async def _send_events(self, streams: list[Stream], send: Send) -> bytes:
        formatter, wants_usage = self._formatter, self._stream_options.include_usage
        continuous_usage = wants_usage and self._stream_options.continuous_usage_stats
        role_chunks = formatter.role_chunks(len(streams) * self._n)
        prompt_tokens, completion_tokens = sum(first.prompt_tokens for first, _ in streams), 0

        async def forward(index: int, event: Event, logprobs: EncodedLogprobs | None) -> None:
            nonlocal completion_tokens
            # These wait for the first token, or clients would mistake them for it when measuring TTFT.
            while role_chunks:
                await write_part(send, _data([to_json(role_chunks.pop(0))]))
            completion_tokens += len(event.token_ids)
            usage = {"usage": usage_of(prompt_tokens, completion_tokens)} if continuous_usage else {}
            await write_part(send, _data(formatter.chunk(index, event, logprobs, usage)))

        await self._read(streams, forward)
        if wants_usage:
            await write_part(
                send, _data([to_json(formatter.usage_chunk(usage_and_timings(self._final_events)))])
            )
        return _DONE

    def _error_events(self, error: KvbatonError) -> bytes:
        return _data([to_json(error_body(error))]) + _DONE

    async def _build_whole(self, streams: list[Stream]) -> list[bytes]:
        choices: dict[int, Choice] = {}
        all_logprobs: dict[int, EncodedLogprobs] = {}
        num_logprobs = 0

        async def collect(index: int, event: Event, logprobs: EncodedLogprobs | None) -> None:
            nonlocal num_logprobs
            (choices.get(index) or choices.setdefault(index, Choice())).add(event)
            if logprobs and all_logprobs.setdefault(index, logprobs) is not logprobs:
                all_logprobs[index].extend(logprobs)
            num_logprobs += len(event.logprobs) * self._logprobs_per_token
            if num_logprobs > limits.MAX_LOGPROBS:
                raise too_many_logprobs()

        await self._read(streams, collect)
        encoded = []
        for index in range(len(choices)):
            encoded.append(self._formatter.whole_choice(index, choices.pop(index), all_logprobs.get(index)))
            if len(encoded) % CHOICES_PER_TURN == 0:
                await take_turn()
        return self._formatter.whole_response(encoded, usage_and_timings(self._final_events))


def _data(parts: Iterable[bytes]) -> bytes:
    return b"data: %b\n\n" % b"".join(parts)
