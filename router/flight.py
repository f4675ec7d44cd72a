"""Takes one request through the groups. worker.proto has the order of a hand-off's messages."""

from kvbaton.common.block_hash import extend_hashes
from kvbaton.common.errors import Code, KvbatonError
from kvbaton.common.settings import RoutingSettings
from kvbaton.protos.v1.router_pb2 import REQUEST_STATE_FAILED
from kvbaton.protos.v1.types_pb2 import ROLE_DECODE
from kvbaton.protos.v1.worker_pb2 import Abort, Command, Proceed, Pull, Token
from kvbaton.router.answer import Answer
from kvbaton.router.fleet import Fleet
from kvbaton.router.group import Group
from kvbaton.router.placement import Candidate, pick_decode, pick_prefill, worth_a_hand_off


class Flight:
    def __init__(self, answer: Answer, fleet: Fleet, settings: RoutingSettings) -> None:
        self.answer, self._job, self._fleet, self._settings = answer, answer.job, fleet, settings
        self._hashes: dict[int, list[bytes]] = {}  # by block size
        self._decode: Group | None = None
        self._prefill: Group | None = None
        self._handing_off = False  # the decode group has yet to be told to proceed
        self._cached_at_decode = 0
        self._first_tokens: list[Token] = []

    def start(self) -> None:
        sampling = self._job.sampling
        groups = [g for g in self._fleet.usable(ROLE_DECODE) if self._fits(g, sampling.max_tokens)]
        if not groups:
            raise KvbatonError("No decode group is ready. See `kvbaton status`.", Code.UNAVAILABLE)
        if not (groups := self._with_queue_room(groups)):
            raise KvbatonError("The queues are full. Try again shortly.", Code.RESOURCE_EXHAUSTED)
        remote = any(map(self._partners, groups))
        best = pick_decode(self._candidates(groups), sampling.max_tokens, remote)
        partners = self._partners(best.group)
        hand_off = bool(partners) and (
            self._settings.remote_prefill == "always" or worth_a_hand_off(best.uncached)
        )
        if hand_off and sampling.max_tokens == 1:  # the first token is the whole answer
            self._start_prefill(partners, hand_off=False)
        else:
            self._decode, self._handing_off = best.group, hand_off
            best.group.start(self._job, self, best.uncached, hand_off)

    def close(self) -> None:
        """Frees whatever the groups still hold for the request."""
        for group in (self._decode, self._prefill):
            if group:
                group.drop(self._job.id)

    def admitted(self, group: Group, cached_tokens: int) -> None:
        self.answer.cached_tokens = cached_tokens
        if not (self._handing_off and self._decode):
            return
        if group is self._prefill:
            self._decode.send(Command(job=self._job.id, pull=Pull(address=group.info.address)))
            return
        # The prefill group is picked only now, by the freshest load.
        self._cached_at_decode = cached_tokens
        if partners := self._partners(group):
            self._start_prefill(partners, hand_off=True)
        else:
            self._proceed([])

    def sampled(self, group: Group, token: Token) -> None:
        goes_on = self.answer.add(token)
        if not self.answer.running:
            self.close()
        elif group is self._prefill:
            self._first_tokens.append(token)
            if len(self._first_tokens) == self._job.sampling.n:  # they all come in one report
                self._proceed(
                    [t for t in self._first_tokens if not self.answer.choices[t.choice].finish_reason]
                )
        elif not goes_on:
            group.send(Command(job=self._job.id, abort=Abort(choice=token.choice)))

    def lost(self, group: Group, reason: str) -> None:
        if group is self._decode or self._decode is None:
            error = KvbatonError(f"{group.info.id} {reason}. Send the request again.", Code.UNAVAILABLE)
            self.answer.cut_short(REQUEST_STATE_FAILED, error)
            self.close()
        elif self._handing_off:
            self.answer.cached_tokens = self._cached_at_decode
            self._proceed([])

    def _start_prefill(self, groups: list[Group], hand_off: bool) -> None:
        best = pick_prefill(self._candidates(groups))
        self._prefill = best.group
        best.group.start(self._job, self, best.uncached, hand_off)

    def _proceed(self, first_tokens: list[Token]) -> None:
        self._handing_off = False
        if self._decode:
            self._decode.send(Command(job=self._job.id, proceed=Proceed(first_tokens=first_tokens)))

    def _partners(self, decode: Group) -> list[Group]:
        return self._with_queue_room(
            [group for group in self._fleet.partners(decode) if self._fits(group, 1)]
        )

    def _with_queue_room(self, groups: list[Group]) -> list[Group]:
        return [group for group in groups if group.waiting < self._settings.max_queue]

    def _fits(self, group: Group, new_tokens: int) -> bool:
        return len(self._job.prompt) + new_tokens <= group.info.max_tokens

    def _candidates(self, groups: list[Group]) -> list[Candidate[Group]]:
        prompt = self._job.prompt
        for size in {group.info.block_size for group in groups} - self._hashes.keys():
            self._hashes[size] = extend_hashes([], prompt, size)
        return [group.candidate(len(prompt), self._hashes[group.info.block_size]) for group in groups]
