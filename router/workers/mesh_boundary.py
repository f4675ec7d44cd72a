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
        self._others_model_ids: set[str] = set()
        self._others_groups: set[str] = set()  # by id. They stay another mesh's while its routers are down.

    def own_routers(self, registered: list[RouterStatus]) -> list[RouterStatus]:
        """Also notes which weights the other meshes' routers have."""
        others = [r for r in registered if not self._is_named and are_of_different_meshes(self._me, r)]
        self._others_model_ids = {id for router in others for id in router.model_ids}
        return [router for router in registered if router not in others]

    def is_own(self, group: GroupInfo) -> bool:
        return self._is_named or group.address in self.listed or group.model_id in self._me.model_ids

    def is_of_another_mesh(self, group: GroupInfo) -> bool:
        if self.is_own(group):
            return False
        if group.model_id in self._others_model_ids:
            self._others_groups.add(group.id)
        return group.id in self._others_groups

    def adopt(self, groups: Iterable[GroupInfo]) -> None:
        """Groups with their weights are this mesh's from now on."""
        for group in groups:
            if group.model_id not in self._me.model_ids and not self.is_of_another_mesh(group):
                self._me.model_ids.append(group.model_id)
