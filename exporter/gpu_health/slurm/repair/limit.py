"""The rules of the setting `repair-limit`, which says how many nodes may be under repair at once.

The nodes share nothing but Slurm. So a node takes its place by saying in its drain reason that it is repairing.
"""

from __future__ import annotations

import time
from collections.abc import Sequence

from gpu_health.model import fitness
from gpu_health.slurm import drain_reason, drains
from gpu_health.slurm.drain_reason import Note
from gpu_health.slurm.hook import Hook
from gpu_health.slurm.node import ListedNode
from gpu_health.slurm.node_state import SlurmNodeState
from gpu_health.slurm.settings import RepairLimit
from gpu_health.slurm.slurm_conf import count_gpus
from gpu_health.slurm.way_back import Hold

CLAIM = "about to start"  # the note of a node that has asked for a place, and does not know yet whether it has one
# A node that gets no health check can't give its place up. It loses the place when its reason has not changed for this
# many seconds. A node that may be running its test has the test's time too.
_LONGEST_SILENCE = 3600.0


def count_places(nodes: Sequence[ListedNode], limit: RepairLimit) -> int:
    gpu_nodes = sum(count_gpus(node.state.resources) > 0 for node in nodes)
    return limit.nodes or fitness.most_nodes_to_take_out(gpu_nodes, limit.share)


def queue(nodes: Sequence[ListedNode], now: float, longest_test: float) -> list[str]:
    """Returns the names of the nodes that have a place or ask for one, in the order in which they get one.

    Slurm has no conditional update, so several nodes can ask for the last place at the same moment. Each of them then
    finds the same order: first the nodes that have a place, then by the time of the request, and then by name.
    """
    ranked = []
    for node in nodes:
        note = drain_reason.parse_note(node.state.reason)
        is_absent = node.state.states & {"DOWN", "INVALID_REG"} or node.state.awaits_slurmd
        has_lapsed = now - node.reason_time > _LONGEST_SILENCE + (0 if is_absent else longest_test)
        if node.state.is_drained_by_hooks and note.is_repairing and not has_lapsed:
            ranked.append((note.text == CLAIM, node.reason_time, node.name))
    return [name for *_, name in sorted(ranked)]


def has_a_place(reason: str) -> bool:
    note = drain_reason.parse_note(reason)
    return note.is_repairing and note.text != CLAIM


def take_a_place(hook: Hook, before: SlurmNodeState, hold: Hold) -> bool:
    """Asks for a place if one is free, and returns whether this node has got it."""
    nodes, name, longest_test = hook.node.list_nodes(), hook.node.name, hook.settings.require_pass_timeout
    places = count_places(nodes, hook.settings.repair_limit)
    if len(set(queue(nodes, time.time(), longest_test)) - {name}) >= places:
        return False
    drains.replace_findings(hook, before, hold.found, hold.status, Note(CLAIM, is_repairing=True))
    if len(nodes) <= places:  # Every node could have a place.
        return True
    time.sleep(drains.WAIT_FOR_OTHER_DRAINS)
    return name not in queue(hook.node.list_nodes(), time.time(), longest_test)[places:]
