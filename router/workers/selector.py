"""Chooses the groups for one prompt, by applying placement.py to the pools' shortlists."""

from kvbaton.common.block_hash import extend_hashes
from kvbaton.router.workers.group import WorkerGroup
from kvbaton.router.workers.placement import Candidate, pick_decode, pick_prefill
from kvbaton.router.workers.pool import GroupFilter
from kvbaton.router.workers.registry import WorkerRegistry


class GroupSelector:
    def __init__(
        self, registry: WorkerRegistry, tokens: list[int], cache_salt: str, adapter: str, share_ahead: float
    ) -> None:
        """`share_ahead` is the share of each group's waiting prompts that would go before this one."""
        self._share_ahead, self._adapter = share_ahead, adapter
        self._registry, self._tokens, self._cache_salt = registry, tokens, cache_salt
        self._hashes: dict[int, list[bytes]] = {}  # by block size

    def decode(self, eligible: GroupFilter, tokens_left: int) -> Candidate[WorkerGroup]:
        """At least one decode group must be eligible."""
        groups = self._registry.decode.shortlist(eligible, self._hashes_for)
        can_hand_off = any(group.fingerprint in self._registry.prefill.by_fingerprint for group in groups)
        return pick_decode(self._candidates(groups), tokens_left, can_hand_off)

    def prefill(self, decode: WorkerGroup) -> Candidate[WorkerGroup] | None:
        """The best prefill group whose KV `decode` can use, if there is one."""

        def eligible(group: WorkerGroup) -> bool:
            same_weights = group.weights_digests.get(self._adapter) == decode.weights_digests[self._adapter]
            return (
                same_weights
                and group.fingerprint == decode.fingerprint
                and len(self._tokens) < group.max_model_len
            )

        groups = self._registry.prefill.shortlist(eligible, self._hashes_for)
        return pick_prefill(self._candidates(groups)) if groups else None

    def _candidates(self, groups: list[WorkerGroup]) -> list[Candidate[WorkerGroup]]:
        return [
            g.candidate(len(self._tokens), self._hashes_for(g.block_size), self._share_ahead) for g in groups
        ]

    def _hashes_for(self, block_size: int) -> list[bytes]:
        if block_size not in self._hashes:
            digest = self._registry.decode.adapters.get(self._adapter, "")
            self._hashes[block_size] = extend_hashes([], self._tokens, block_size, self._cache_salt, digest)
        return self._hashes[block_size]
