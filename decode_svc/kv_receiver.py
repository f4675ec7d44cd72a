"""Pulls a prompt's KV from a prefill group, each chunk while the next is being computed."""

from collections import Counter

from kvbaton.common import rpc
from kvbaton.common.watchdog import within
from kvbaton.engine.core.loop import Engine
from kvbaton.engine.core.sequence import Sequence
from kvbaton.kvtransfer.peers import Peers
from kvbaton.kvtransfer.plan import slot_mapping
from kvbaton.kvtransfer.puller import TRANSFER_ERRORS, transfer_error
from kvbaton.protos.v1.worker_pb2 import FollowRequest, LeaseProgress
from kvbaton.protos.v1.worker_pb2_grpc import PrefillStub

MAX_PULL_TOKENS = 512  # at a time, so that the lease is renewed during a long transfer


class KvReceiver:
    def __init__(self, engine: Engine, timeout: float, dialer: rpc.Dialer) -> None:
        self._engine, self._timeout = engine, timeout
        self._peers = Peers(dialer)

    async def pull_prompt(self, address: str, sequence: Sequence) -> Counter[str]:
        """Pulls the KV that the sequence lacks into its blocks, and returns the bytes by transport.

        Raises UNAVAILABLE unless the prefill group confirms that it held the blocks to the end.
        """
        received: Counter[str] = Counter()
        pulled, total = sequence.num_computed, len(sequence.tokens)
        async with self._peers.use(address) as peer:
            call = PrefillStub(peer.channel).Follow(metadata=peer.metadata)

            async def read() -> LeaseProgress | None:
                message = await within(self._timeout, call.read())
                return message if isinstance(message, LeaseProgress) else None

            async def report() -> None:
                request = FollowRequest(attempt_id=sequence.request.attempt_id, pulled_tokens=pulled)
                await within(self._timeout, call.write(request))

            try:
                await report()
                progress = first = await read()
                while first and progress:
                    while pulled < progress.ready_tokens:
                        tokens = range(pulled, min(pulled + MAX_PULL_TOKENS, progress.ready_tokens))
                        into = slot_mapping(sequence.blocks, self._engine.scheduler.kv.block_size, tokens)
                        received += await self._engine.ranks.pull(first.location, tokens, into)
                        self._engine.metrics.pulled_tokens.inc(len(tokens))
                        pulled = tokens.stop
                        await report()
                    progress = await read()  # None only once the call has ended OK
                if pulled != total:
                    raise EOFError(f"The lease ended after {pulled} of {total} tokens.")
            except TRANSFER_ERRORS as failure:
                raise transfer_error(failure, self._timeout) from None
            finally:
                call.cancel()
        return received
