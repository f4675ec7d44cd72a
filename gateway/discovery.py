"""Picks a gateway's routers from those in Redis, which may belong to several meshes."""

from itertools import combinations

from kvbaton.common.errors import Code, KvbatonError
from kvbaton.common.mesh_identity import are_of_different_meshes, keys_digest
from kvbaton.common.settings import GatewaySettings
from kvbaton.protos.v1.router_pb2 import RouterStatus


class RouterPicker:
    """Without --mesh-name, it finds the mesh that has the gateway's API keys, and then keeps to that one."""

    def __init__(self, settings: GatewaySettings) -> None:
        self._is_named, self._keys_digest = bool(settings.mesh_name), keys_digest(settings)
        self._last_picked: RouterStatus | None = None
        self._other_meshes: set[tuple[str, ...]] = set()

    def addresses(self, registered: list[RouterStatus]) -> list[str]:
        """Raises if there are none."""
        if not (routers := registered if self._is_named else self._of_own_mesh(registered)):
            which = " with this gateway's API keys" * bool(registered)
            message = f"No router{which} is registered in Redis yet. Start `kvbaton router`."
            raise KvbatonError(message, Code.UNAVAILABLE)
        self._last_picked = next((r for r in routers if r.keys_digest == self._keys_digest), routers[0])
        return [router.address for router in routers]

    def _of_own_mesh(self, registered: list[RouterStatus]) -> list[RouterStatus]:
        if (last := self._last_picked) and (
            own := [r for r in registered if not are_of_different_meshes(last, r)]
        ):
            self._other_meshes |= {_mesh_of(router) for router in registered if router not in own}
            return own
        # A router that never ran beside the gateway's own may have replaced them.
        with_keys = [router for router in registered if router.keys_digest == self._keys_digest]
        routers = [router for router in with_keys if _mesh_of(router) not in self._other_meshes]
        if (with_keys and not routers) or any(
            are_of_different_meshes(a, b) for a, b in combinations(routers, 2)
        ):
            message = "Redis has several meshes. Give each a --mesh-name, or give this gateway --address."
            raise KvbatonError(message, Code.UNAVAILABLE)
        return routers


def _mesh_of(router: RouterStatus) -> tuple[str, ...]:
    return router.model, router.keys_digest
