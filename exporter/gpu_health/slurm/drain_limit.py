"""The rules of the setting `drain-limit`.

One bad driver or setting can make every node unfit at once, although jobs still run. The limit keeps the hooks from
emptying the cluster then. It never applies to a node on which jobs would die.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from gpu_health.model import fitness
from gpu_health.model.reasons import REASONS
from gpu_health.model.status import Status
from gpu_health.model.verdicts import STATES
from gpu_health.slurm import drain_reason
from gpu_health.slurm.node import ListedNode
from gpu_health.slurm.slurm_conf import count_gpus
from gpu_health.status.devices import all_devices
from gpu_health.status.findings import LEFTOVER, Finding

Effects = Mapping[str, str]  # the effect of each reason

_BLOCKING_EFFECTS = ("unavailable", "busy")
# A process still starts despite these findings, but a job is likely to die.
_NEVER_LIMITED = ("nvswitch_fault", LEFTOVER, "qualifying")


class Places(NamedTuple):
    """How much of the limit is used."""

    taken_by: list[ListedNode]  # the nodes that the hooks have drained although they still start a process
    limit: int
    gpu_nodes: int


def usual_effects(site_effects: Iterable[tuple[str, str]]) -> dict[str, str]:
    """Returns the effect of each reason on this site. `fail-on` may also name a state, which stands for itself."""
    from_catalogue: dict[str, str] = {name: reason.effect for name, reason in REASONS.items()}
    return {state: state for state in STATES} | from_catalogue | dict(site_effects)


def effects_here(usual: Effects, status: Status) -> Effects:
    """Returns the effects as this node's status shows them. If a reason has several, a blocking effect counts."""
    of_devices = [condition for device in all_devices(status["gpus"]) for condition in device.status["conditions"]]
    conditions = sorted([*status["conditions"], *of_devices], key=lambda each: each["effect"] in _BLOCKING_EFFECTS)
    return {**usual, **{condition["reason"]: condition["effect"] for condition in conditions}}


def applies(found: Iterable[Finding], effects: Effects) -> bool:
    """Says whether a node with only these findings still starts a process, so that the limit applies to it."""
    return not any(each.what in _NEVER_LIMITED or effects.get(each.what) in _BLOCKING_EFFECTS for each in found)


def places(nodes: Sequence[ListedNode], share: float, effects: Effects) -> Places:
    gpu_nodes = sum(count_gpus(node.state.resources) > 0 for node in nodes)
    taken_by = [
        node
        for node in nodes
        if node.state.is_drained_by_hooks and applies(drain_reason.parse(node.state.reason), effects)
    ]
    return Places(taken_by, fitness.most_nodes_to_take_out(gpu_nodes, share), gpu_nodes)


def keeps_its_place(name: str, before: Places, after: Places) -> bool:
    """Says whether a node that has just drained itself is within the limit.

    Slurm has no conditional update, so several nodes can take the last place at the same moment. Each of them then
    ranks the nodes in the same way: first those that were already drained, then by time, and then by name.
    """
    earlier = {node.name for node in before.taken_by}
    ranked = sorted(after.taken_by, key=lambda node: (node.name not in earlier, node.reason_time, node.name))
    return name not in [node.name for node in ranked[after.limit :]]
