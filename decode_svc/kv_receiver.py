"""Follows a lease at a prefill group, and has the ranks pull each chunk while the next is computed."""

from collections import Counter

from kvbaton.common.credentials import Credentials
from kvbaton.common.watchdog import within
from kvbaton.engine.core.loop import Engine
from kvbaton.engine.core.sequence import Sequence
from kvbaton.kvtransfer.peers import Peers
from kvbaton.kvtransfer.plan import slots_of
from kvbaton.kvtransfer.puller import BROKEN, broken_transfer
from kvbaton.protos.v1.worker_pb2 import FollowRequest, Progress
from kvbaton.protos.v1.worker_pb2_grpc import PrefillStub

PULL_TOKENS = 512  # at a time, so that the source hears from us during a long transfer


class KvReceiver:
    def __init__(self, engine: Engine, timeout: float, credentials: Credentials) -> None:
        self._engine, self._timeout = engine, timeout
        self._peers = Peers(credentials)

    async def fetch(self, address: str, sequence: Sequence) -> Counter[str]:
        """Pulls the prompt's KV from `sequence.computed` on, and returns the bytes by transport.

        Raises UNAVAILABLE unless the source confirms that it held the blocks to the end.
        """
        carried: Counter[str] = Counter()
        pulled, total = sequence.computed, len(sequence.tokens)
        async with self._peers.use(address) as peer:
            call = PrefillStub(peer.channel).Follow(metadata=peer.metadata)

            async def read() -> Progress | None:
                message = await within(self._timeout, call.read())
                return message if isinstance(message, Progress) else None

            async def report() -> None:
                request = FollowRequest(job=sequence.job.id, pulled_tokens=pulled)
                await within(self._timeout, call.write(request))

            try:
                await report()
                progress = first = await read()
                while first and progress:
                    while pulled < progress.ready_tokens:
                        tokens = range(pulled, min(pulled + PULL_TOKENS, progress.ready_tokens))
                        into = slots_of(sequence.blocks, self._engine.scheduler.block_size, tokens)
                        carried += await self._engine.ranks.pull(first.offer, tokens, into)
                        self._engine.metrics.pulled_tokens.inc(len(tokens))
                        pulled = tokens.stop
                        await report()
                    progress = await read()  # None only once the call has ended OK
                if pulled != total:
                    raise EOFError(f"The lease ended after {pulled} of {total} tokens.")
            except BROKEN as failure:
                raise broken_transfer(failure, self._timeout) from None
            finally:
                call.cancel()
        return carried
