"""Chooses the groups for one prompt, by applying placement.py to the pools' shortlists."""

from kvbaton.common.block_hash import UNIT, extend_hashes, for_block_size
from kvbaton.router.workers.group import WorkerGroup
from kvbaton.router.workers.placement import Candidate, pick_decode, pick_prefill, with_prefix
from kvbaton.router.workers.pool import GroupFilter
from kvbaton.router.workers.registry import WorkerRegistry


class GroupSelector:
    def __init__(
        self,
        registry: WorkerRegistry,
        tokens: list[int],
        cache_salt: str,
        adapter: str,
        share_ahead: float,
        may_pull: bool = True,
    ) -> None:
        """`share_ahead` is the share of each group's waiting prompts that would go before this one."""
        self._share_ahead, self._adapter = share_ahead, adapter
        self._registry, self._tokens, self._cache_salt = registry, tokens, cache_salt
        self._may_pull = may_pull
        self._sources: list[tuple[int, WorkerGroup]] = []
        self._hashes: dict[int, list[bytes]] = {}  # by block size

    def decode(self, eligible: GroupFilter, tokens_left: int) -> Candidate[WorkerGroup]:
        """At least one decode group must be eligible."""
        self.find_sources()
        groups = self._registry.decode.shortlist(eligible, self.hashes_for)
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

        groups = self._registry.prefill.shortlist(eligible, self.hashes_for)
        return pick_prefill(self._candidates(groups)) if groups else None

    def find_sources(self) -> None:
        """Lists the groups that have a prefix of the prompt: the longest first, and then the least busy."""
        pools = (self._registry.decode, self._registry.prefill) if self._may_pull else ()
        groups = (group for pool in pools for group in pool.likely_sources(self.hashes_for))
        cached = ((g.num_cached(len(self._tokens), self.hashes_for(g.block_size)), g) for g in groups)
        self._sources = [(tokens, group) for tokens, group in cached if tokens]
        self._sources.sort(key=lambda pair: (-pair[0], pair[1].draining, pair[1].load.running))

    def _candidates(self, groups: list[WorkerGroup]) -> list[Candidate[WorkerGroup]]:
        num_tokens, candidates = len(self._tokens), []
        for group in groups:
            candidate = group.candidate(num_tokens, self.hashes_for(group.block_size), self._share_ahead)
            cached = num_tokens - candidate.uncached
            for tokens, source in self._sources:
                if tokens > cached and group.may_pull_from(source, self._adapter):
                    candidate = with_prefix(candidate, source, tokens - cached)
                    break
            candidates.append(candidate)
        return candidates

    def hashes_for(self, block_size: int) -> list[bytes]:
        if not self._hashes:
            digest = self._registry.decode.adapters.get(self._adapter, "")
            self._hashes[UNIT] = extend_hashes([], self._tokens, UNIT, self._cache_salt, digest)
        if block_size not in self._hashes:
            self._hashes[block_size] = for_block_size(self._hashes[UNIT], block_size)
        return self._hashes[block_size]
