"""Writes nothing, and remembers what it would have written. So each step is logged once, and the limit is felt."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import lightkube
from lightkube.resources import core_v1

from gpu_health.controller.api import Api
from gpu_health.controller.objects import Node, Pod, Taint
from gpu_health.controller.record import Notice, Record, Summary


class _Changes(NamedTuple):
    record: Record | None
    condition: Summary | None
    added: frozenset[Taint] = frozenset()
    removed: frozenset[Taint] = frozenset()

    def on(self, node: Node) -> Node:
        taints = (*(taint for taint in node.taints if taint not in self.removed | self.added), *self.added)
        is_cordoned = node.is_cordoned or bool(self.record and self.record.cordon == "ours")
        return node._replace(record=self.record, condition=self.condition, taints=taints, is_cordoned=is_cordoned)


class DryRun(Api):
    def __init__(self, client: lightkube.AsyncClient, namespace: str, ledger: str) -> None:
        super().__init__(client, namespace, ledger)
        self._changes: dict[str, _Changes] = {}

    def convert(self, whole: core_v1.Node) -> Node:
        node = super().convert(whole)
        return self._changes[node.uid].on(node) if node.uid in self._changes else node

    def _so_far(self, node: Node) -> _Changes:
        return self._changes.get(node.uid, _Changes(node.record, node.condition))

    def _pretend(self, node: Node, changes: _Changes) -> Node:
        self._changes[node.uid] = changes
        return changes.on(node)

    async def set_spec(self, node: Node, record: Record | None, taints: tuple[Taint, ...], is_cordoned: bool) -> Node:
        old, added, removed = self._so_far(node), {*taints} - {*node.taints}, {*node.taints} - {*taints}
        changes = _Changes(record, old.condition, (old.added | added) - removed, (old.removed | removed) - added)
        return self._pretend(node._replace(is_cordoned=is_cordoned), changes)

    async def set_condition(self, node: Node, record: Record | None, condition: Summary | None, now: float) -> Node:
        return self._pretend(node, self._so_far(node)._replace(record=record, condition=condition))

    async def add_event(self, notice: Notice, about: Node | Pod) -> None:
        pass

    async def claims(self) -> tuple[dict[str, int], str]:
        return {}, ""

    async def change_claims(self, changes: Mapping[str, int | None], version: str) -> None:
        pass
