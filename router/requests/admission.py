"""Turns a Generate or Resume call into a `RouterRequest`, or refuses it."""

import asyncio
import secrets
from contextlib import suppress
from itertools import takewhile
from operator import eq

from kvbaton.common.errors import Code, KvbatonError, excerpt, unknown_model
from kvbaton.common.sampling import check_token_ids
from kvbaton.common.sandbox.pool import Sandbox
from kvbaton.common.settings import RoutingSettings
from kvbaton.protos.v1 import router_pb2 as pb
from kvbaton.protos.v1.types_pb2 import Sampling
from kvbaton.router.requests.preparation import LengthLimits, Prepared, Preparer
from kvbaton.router.requests.request import RouterRequest
from kvbaton.router.requests.timings import RequestTimes
from kvbaton.router.requests.validation import check_request_id, validate
from kvbaton.router.text.tokenizer import Tokenizer
from kvbaton.router.workers.pool import WorkerPool

MAX_EPOCH = 2**30


class Admission:
    def __init__(
        self,
        settings: RoutingSettings,
        tokenizer: Tokenizer,
        sandbox: Sandbox[Tokenizer],
        decode_pool: WorkerPool,
        sampling_defaults: Sampling | None = None,
    ) -> None:
        self._sampling_defaults = sampling_defaults or Sampling()
        self._settings, self._decode_pool = settings, decode_pool
        self.model = settings.served_model_name or settings.model
        self.aliases = settings.model_alias
        self.tokenizer, self.preparer = tokenizer, Preparer(tokenizer, sandbox)
        self._longest_group_limit = 0  # the largest max_model_len of a decode group

    @property
    def adapters(self) -> list[str]:
        return sorted(self._decode_pool.adapters.keys() - {self.model, *self.aliases})

    def max_model_len(self) -> int:
        """The model's context length, or the largest decode group's KV pool if that is smaller.

        With no decode group, the last size seen is used: the groups will probably come back as they were.
        """
        self._longest_group_limit = max(self._decode_pool.max_model_lens, default=self._longest_group_limit)
        return min(self.tokenizer.max_model_len, self._longest_group_limit or self.tokenizer.max_model_len)

    async def admit(self, tenant: str, call: pb.GenerateRequest, times: RequestTimes) -> RouterRequest:
        request_id = check_request_id(call.request_id or secrets.token_hex(16))
        return self._new_request(tenant, request_id, await self._prepare(tenant, call), times)

    async def admit_resumed(
        self, tenant: str, call: pb.ResumeRequest, record: pb.RequestRecord | None, times: RequestTimes
    ) -> RouterRequest:
        """The input comes from the journal's record if there is one, and otherwise from the call."""
        if len(call.received) > (choices := max((record or call.request).sampling.n, 1)):
            raise KvbatonError(f"The request has only {choices} choices.", param="received")
        if record is None:
            num_received = max((len(tokens.ids) for tokens in call.received), default=0)
            prepared = await self._prepare(tenant, call.request, num_received)
        else:
            await self._check_is_same_request(tenant, call, record)
            prepared = self._from_record(record)
        request = self._new_request(tenant, check_request_id(call.request_id), prepared, times)
        await self._restore_progress(request, call, record or pb.RequestRecord())
        return request

    async def _prepare(self, tenant: str, call: pb.GenerateRequest, num_received: int = 0) -> Prepared:
        if adapter := self._adapter_of(call):
            await self._wait_for_a_group()
            if not self._has_seen_a_group:
                message = f"No decode group is ready to serve {excerpt(adapter)}. See `kvbaton status`."
                raise KvbatonError(message, Code.UNAVAILABLE)
            if adapter not in self.adapters:
                raise unknown_model(adapter, [self.model, *self.aliases, *self.adapters])
        if call.WhichOneof("prompt") is None:
            raise KvbatonError("The request has no prompt. Set text, chat or tokens.", param="prompt")
        if call.fit_max_tokens or not call.sampling.HasField("max_tokens"):
            await self._wait_for_a_group()
        given = {field.name for field, _ in call.sampling.ListFields()}
        for field, value in self._sampling_defaults.ListFields():
            if field.name not in given:
                setattr(call.sampling, field.name, value)
        limits = LengthLimits(self.max_model_len(), frozenset(self._decode_pool.max_model_lens), num_received)
        return (await self.preparer.prepare(tenant, call, limits))._replace(adapter=adapter)

    def _adapter_of(self, call: pb.GenerateRequest) -> str:
        return "" if call.model == self.model or call.model in self.aliases else call.model

    def _from_record(self, record: pb.RequestRecord) -> Prepared:
        prompt, tokenizer = record.prompt_token_ids[:], self.tokenizer
        # No `eos`: a record already has those among its stop tokens.
        sampling = validate(
            prompt, record.sampling, vocabulary=tokenizer.vocabulary, max_model_len=tokenizer.max_model_len
        )
        echo = record.echo if record.HasField("echo") else None
        return Prepared(prompt, sampling, record.format if record.chat else None, record.adapter, echo)

    def _new_request(
        self, tenant: str, request_id: str, prepared: Prepared, times: RequestTimes
    ) -> RouterRequest:
        return RouterRequest(tenant, request_id, *prepared, self.tokenizer, times)

    async def _restore_progress(
        self, request: RouterRequest, call: pb.ResumeRequest, record: pb.RequestRecord
    ) -> None:
        """Where the record and the caller disagree about a choice's tokens, the caller is right."""
        request.epoch = min(max(call.epoch or record.epoch, 1), MAX_EPOCH) + 1
        request.weights_digest = call.weights[:64] or record.weights
        request.count_cached(record.cached_tokens)
        request.crashes.isolated_crashes = record.isolated_crashes
        for index, choice in enumerate(request.choices):
            given = call.received[index] if index < len(call.received) else pb.TokenIds()
            received = given.ids[: request.sampling.max_tokens]
            check_token_ids("received", received, self.tokenizer.vocabulary)
            saved = record.choices[index] if index < len(record.choices) else pb.ChoiceRecord()
            if saved.token_ids[: len(received)] != received:
                in_common = sum(takewhile(bool, map(eq, saved.token_ids, received)))
                saved = pb.ChoiceRecord(token_ids=received, scores=saved.scores[:in_common])
            if request.sampling.echo and not received:  # it starts over, as the journal has no prompt scores
                saved = pb.ChoiceRecord()
            await request.restore_choice(index, saved, len(received))
            if len(choice.tokens) < len(given.ids):
                raise KvbatonError(f"Choice {index} ends before its received tokens do.", param="received")

    @property
    def _has_seen_a_group(self) -> bool:
        return bool(self._decode_pool.max_model_lens or self._longest_group_limit)

    async def _wait_for_a_group(self) -> None:
        """A new router learns the adapters and the default of max_tokens from its decode groups."""
        with suppress(TimeoutError):
            async with asyncio.timeout(self._settings.recovery_timeout):
                while not self._has_seen_a_group:  # noqa: ASYNC110
                    await asyncio.sleep(0.05)

    async def _check_is_same_request(
        self, tenant: str, call: pb.ResumeRequest, record: pb.RequestRecord
    ) -> None:
        """A caller that never saw its request accepted may have picked the id of another request."""
        if call.HasField("request") and not call.epoch:
            limits = LengthLimits(self.tokenizer.max_model_len)
            prepared = await self.preparer.prepare(tenant, call.request, limits)
            if (prepared.prompt, self._adapter_of(call.request)) != (
                record.prompt_token_ids[:],
                record.adapter,
            ):
                message = f"Another request has the id {call.request_id}."
                raise KvbatonError(message, Code.ALREADY_EXISTS, "request_id")
