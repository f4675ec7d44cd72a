"""Turns a Generate or Resume call into a `RouterRequest`, or refuses it."""

import asyncio
import secrets
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from kvbaton.common.errors import Code, KvbatonError, excerpt
from kvbaton.common.grammars import lower_thread_priority
from kvbaton.common.sampling import check_token_ids
from kvbaton.common.settings import RoutingSettings
from kvbaton.protos.v1 import router_pb2 as pb
from kvbaton.router.requests.queue import SMALL_BYTES, TokenizerThreads
from kvbaton.router.requests.request import RouterRequest
from kvbaton.router.requests.timings import RequestTimes
from kvbaton.router.requests.validation import check_request_id, validate
from kvbaton.router.text.input_processor import process_input
from kvbaton.router.text.tokenizer import Tokenizer
from kvbaton.router.workers.pool import WorkerPool

MAX_EPOCH = 2**30


class Admission:
    def __init__(self, settings: RoutingSettings, tokenizer: Tokenizer, decode_pool: WorkerPool) -> None:
        self._settings, self._decode_pool = settings, decode_pool
        self.model = settings.served_model_name or settings.model
        self.tokenizer, self.threads = tokenizer, TokenizerThreads()
        self._grammar_threads = ThreadPoolExecutor(16, "grammar", lower_thread_priority)
        self._longest_group_limit = 0  # the largest max_model_len of a decode group

    def max_model_len(self) -> int:
        """The model's context length, or the largest decode group's KV pool if that is smaller.

        With no decode group, the last size seen is used: the groups will probably come back as they were.
        """
        self._longest_group_limit = max(self._decode_pool.max_model_lens, default=self._longest_group_limit)
        return min(self.tokenizer.max_model_len, self._longest_group_limit or self.tokenizer.max_model_len)

    async def admit(self, tenant: str, call: pb.GenerateRequest, times: RequestTimes) -> RouterRequest:
        request_id = call.request_id or secrets.token_hex(16)
        max_model_len = await self._max_model_len_for(call)
        size = call.ByteSize() + SMALL_BYTES * call.sampling.logprobs  # logprobs may have to load a table
        group_limits = self._decode_pool.max_model_lens
        request = await self.threads.run(
            size, lambda: self._new_request(tenant, request_id, call, times, max_model_len, group_limits)
        )
        await self._check_grammar(request, call)
        return request

    async def admit_resumed(
        self, tenant: str, call: pb.ResumeRequest, record: pb.RequestRecord | None, times: RequestTimes
    ) -> RouterRequest:
        """The input comes from the journal's record if there is one, and otherwise from the call."""
        max_model_len = (
            self.tokenizer.max_model_len if record else await self._max_model_len_for(call.request)
        )
        group_limits = self._decode_pool.max_model_lens

        def rebuild() -> RouterRequest:
            if record is None:
                num_received = max((len(tokens.ids) for tokens in call.received), default=0)
                request = self._new_request(
                    tenant, call.request_id, call.request, times, max_model_len, group_limits, num_received
                )
            else:
                self._check_is_same_request(call, record)
                prompt, format = record.prompt_token_ids[:], record.format if record.chat else None
                # No `eos`: a record already has those among its stop tokens.
                sampling = validate(
                    prompt, record.sampling, vocabulary=self.tokenizer.vocabulary, max_model_len=max_model_len
                )
                request = RouterRequest(
                    tenant, call.request_id, prompt, sampling, format, self.tokenizer, times
                )
            self._restore_progress(request, call, record or pb.RequestRecord())
            return request

        return await self.threads.run(call.ByteSize() + (record.ByteSize() if record else 0), rebuild)

    def _new_request(
        self,
        tenant: str,
        request_id: str,
        call: pb.GenerateRequest,
        times: RequestTimes,
        max_model_len: int,
        group_limits: Iterable[int],
        num_received: int = 0,
    ) -> RouterRequest:
        if call.model and call.model != self.model:
            message = f"The model {excerpt(call.model)} does not exist. This mesh serves {self.model}."
            raise KvbatonError(message, Code.NOT_FOUND, "model")
        check_request_id(request_id)
        if call.WhichOneof("prompt") is None:
            raise KvbatonError("The request has no prompt. Set text, chat or tokens.", param="prompt")
        tokenizer = self.tokenizer
        prompt, given, format = process_input(call, tokenizer)
        if not given.HasField("max_tokens"):
            # If the default filled the largest KV pool, all such requests would have to go to that group.
            needed = len(prompt) + max(len(prompt), num_received)
            max_model_len = min([max_model_len, *(limit for limit in group_limits if limit >= needed)])
        sampling = validate(
            prompt, given, vocabulary=tokenizer.vocabulary, max_model_len=max_model_len, eos=tokenizer.eos_ids
        )
        return RouterRequest(tenant, request_id, prompt, sampling, format, tokenizer, times)

    def _restore_progress(
        self, request: RouterRequest, call: pb.ResumeRequest, record: pb.RequestRecord
    ) -> None:
        """Where the record and the caller disagree about a choice's tokens, the caller is right."""
        request.epoch = min(max(call.epoch or record.epoch, 1), MAX_EPOCH) + 1
        request.weights_digest = call.weights[:64] or record.weights
        request.cached_tokens = record.cached_tokens
        if len(call.received) > len(request.choices):
            raise KvbatonError(f"The request has only {len(request.choices)} choices.", param="received")
        for index, choice in enumerate(request.choices):
            received = call.received[index].ids[:] if index < len(call.received) else []
            check_token_ids("received", received, self.tokenizer.vocabulary)
            saved = record.choices[index] if index < len(record.choices) else pb.ChoiceRecord()
            if saved.token_ids[: len(received)] != received:
                saved = pb.ChoiceRecord(token_ids=received, scores=saved.scores)
            if request.sampling.echo and not received:  # it starts over, as the journal has no prompt scores
                saved = pb.ChoiceRecord()
            request.restore_choice(index, saved, len(received))
            if len(choice.tokens) < len(received):
                raise KvbatonError(f"Choice {index} ends before its received tokens do.", param="received")

    async def _max_model_len_for(self, call: pb.GenerateRequest) -> int:
        """The default of max_tokens depends on the KV pools, so a new router first waits to see one."""
        with suppress(TimeoutError):
            async with asyncio.timeout(self._settings.recovery_timeout):
                limited = call.sampling.HasField("max_tokens")
                while not (limited or self._decode_pool.max_model_lens or self._longest_group_limit):  # noqa: ASYNC110
                    await asyncio.sleep(0.05)
        return self.max_model_len()

    def _check_is_same_request(self, call: pb.ResumeRequest, record: pb.RequestRecord) -> None:
        """A caller that never saw its request accepted may have picked the id of another request."""
        never_accepted = call.HasField("request") and not call.epoch
        if never_accepted and process_input(call.request, self.tokenizer)[0] != record.prompt_token_ids[:]:
            message = f"Another request has the id {call.request_id}."
            raise KvbatonError(message, Code.ALREADY_EXISTS, "request_id")

    async def _check_grammar(self, request: RouterRequest, call: pb.GenerateRequest) -> None:
        """On threads of its own, so that a slow grammar does not delay the tokenizing of other requests."""
        if grammar := request.sampling.grammar:
            try:
                await asyncio.get_running_loop().run_in_executor(
                    self._grammar_threads, self.tokenizer.grammars.matcher, grammar
                )
            except KvbatonError as error:
                param = call.sampling.WhichOneof("constraint") or "tools"
                raise KvbatonError(error.message, param=param) from None
