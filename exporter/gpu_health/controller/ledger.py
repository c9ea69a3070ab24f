"""Holds the limit on tainted nodes across replicas, with no leader and so no lease to renew.

Before a taint, the node's name and version go into one ConfigMap, by a write that fails if another came first. The
taint is written against that same version of the node. So a claim is void for certain once the node has a later
version and no hold, however long its replica has been stalled.
"""

from __future__ import annotations

from collections.abc import Collection

from gpu_health.controller.api import Api
from gpu_health.controller.objects import Node


async def claim(api: Api, node: Node, held: Collection[str], limit: int) -> bool:
    """Whether this version of the node may be tainted. `held` are the nodes that we know to have a hold."""
    claims, version = await api.claims()
    void = [
        name
        for name, claimed in claims.items()
        if name != node.name and name not in held and _is_void(await api.node(name), claimed)
    ]
    if len({*claims, *held} - {*void, node.name}) >= limit:
        return False
    if claims.get(node.name, -1) < node.version:
        unlisted = dict.fromkeys({*held} - {*claims}, 0)
        await api.change_claims({**dict.fromkeys(void), **unlisted, node.name: node.version}, version)
    return True


def _is_void(node: Node | None, claimed: int) -> bool:
    return not node or (node.version != claimed and not (node.record and node.record.hold))
