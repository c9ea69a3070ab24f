"""Takes all of ours off the nodes, as after an uninstall."""

from __future__ import annotations

import time
from collections.abc import AsyncIterator

import lightkube
from lightkube.resources import core_v1
from msgspec.structs import replace

from gpu_health.controller import tainting
from gpu_health.controller.api import CONFLICT, Api, code_of
from gpu_health.controller.decision import Plan
from gpu_health.controller.objects import Node

_TRIES = 5


async def clean_up(api: Api, owner: str) -> AsyncIterator[str]:
    """Gives the name of each node that it has cleaned."""
    listed = [api.convert(whole) async for whole in api.client.list(core_v1.Node, chunk_size=100)]
    for name in (node.name for node in listed if node.record and node.record.owner == owner):
        for tries_left in reversed(range(_TRIES)):
            try:
                if node := await api.node(name):
                    await _clean(api, node)
                break
            except lightkube.ApiError as error:
                if code_of(error) != CONFLICT or not tries_left:
                    raise
        yield name


async def _clean(api: Api, node: Node) -> None:
    """The record goes last, so that a run that was cut short can be repeated."""
    if (record := node.record) and record.hold:
        others = tainting.without_ours(node.taints, [record.hold.key])
        plan = Plan(replace(record, cordon=""), others, node.is_cordoned and record.cordon != "ours")
        if plan.changes_spec_of(node):
            node = await api.set_spec(node, *plan)
    await api.set_condition(node, None, None, time.time())
