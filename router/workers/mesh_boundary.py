"""Decides which of the groups and routers in a Redis belong to this router's mesh.

With --mesh-name they all do, since the mesh has keys of its own there. Without it, a group with other weights
than the router's MODEL is either another mesh's or the start of a rollout. It is another mesh's if a router
of that mesh has those weights. Otherwise it is on standby, and joins the mesh when one of its groups drains.
"""

from collections.abc import Iterable

from kvbaton.common.mesh_identity import are_of_different_meshes
from kvbaton.protos.v1.router_pb2 import RouterStatus
from kvbaton.protos.v1.types_pb2 import GroupInfo


class MeshBoundary:
    def __init__(self, me: RouterStatus, is_named: bool) -> None:
        """It adds to `me.model_ids`, from which other meshes learn which groups are this one's."""
        self._me, self._is_named = me, is_named
        self.listed: set[str] = set()  # the addresses that the settings or `serve` give
        # Groups that no router has the weights of, while another mesh has no group: they may be that mesh's.
        self.disputed: set[str] = set()
        self._others_model_ids: set[str] = set()
        self._others_groups: set[str] = set()  # by id. They stay another mesh's while its routers are down.

    def own_routers(self, registered: list[RouterStatus]) -> list[RouterStatus]:
        return [r for r in registered if self._is_named or not are_of_different_meshes(self._me, r)]

    def own_groups(self, registered: list[GroupInfo], routers: list[RouterStatus]) -> list[GroupInfo]:
        """Takes all that Redis lists. Returns the groups that are or may become this mesh's."""
        own = self.own_routers(routers)
        others = [router for router in routers if router not in own]
        self._others_model_ids = {id for router in others for id in router.model_ids}
        # Weights were adopted by mistake if they turn out to be the MODEL of another mesh's router.
        theirs = {id for router in others for id in router.model_ids[:1]}
        self._me.model_ids[1:] = [id for id in self._me.model_ids[1:] if id not in theirs]
        running = {group.model_id for group in registered}
        lacks_groups = any(running.isdisjoint(router.model_ids) for router in others)
        unclaimed = (g for g in registered if not self.is_own(g) and g.model_id not in self._others_model_ids)
        self.disputed = {group.id for group in unclaimed} if lacks_groups else set()
        return [group for group in registered if not self.excludes(group)]

    def is_own(self, group: GroupInfo) -> bool:
        return self._is_named or group.address in self.listed or group.model_id in self._me.model_ids

    def excludes(self, group: GroupInfo) -> bool:
        if self.is_own(group):
            return False
        if group.model_id in self._others_model_ids:
            self._others_groups.add(group.id)
        return group.id in self._others_groups or group.id in self.disputed

    def adopt(self, groups: Iterable[GroupInfo]) -> None:
        """Groups with their weights are this mesh's from now on."""
        for group in groups:
            if group.model_id not in self._me.model_ids and not self.excludes(group):
                self._me.model_ids.append(group.model_id)
