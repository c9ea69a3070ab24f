"""Asks many daemons for their status in parallel, and makes a row for each node."""

from __future__ import annotations

import math
import resource
import time
from collections.abc import Collection, Sequence

from gpu_health.client import remote
from gpu_health.client.remote import CredentialFiles
from gpu_health.client.shape import Shape
from gpu_health.client.targets import DaemonTarget
from gpu_health.common.errors import CannotTell
from gpu_health.common.text import duration
from gpu_health.common.threads import run_each
from gpu_health.model.status import Status
from gpu_health.status import fleet
from gpu_health.status.fleet import NodeRow
from gpu_health.status.narrowing import narrowed

_MAX_AT_ONCE = 512


def ask_fleet(
    targets: Sequence[DaemonTarget],
    credentials: CredentialFiles,
    gpus: list[str],
    fail_on: Collection[str],
    node_timeout: float,
    deadline: float,
) -> list[NodeRow]:
    """Returns a row for each target, even if the target gave no answer.

    `gpus` and `fail_on` are the values of the flags --gpus and --fail-on of `check`.
    """
    client, shape = remote.Client(credentials, [target.url for target in targets]), Shape(Status)
    # Use only half of the file descriptors, because a request that has timed out may keep its socket open for a while.
    at_once = max(1, min(_MAX_AT_ONCE, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2 - 8))
    # Limit each node's time, so that nodes which do not answer leave time for the nodes at the end of the list.
    time_per_node = (deadline - time.monotonic()) / math.ceil(len(targets) / at_once)
    timeout = max(remote.SHORTEST_WAIT, min(node_timeout, time_per_node))
    late, unasked = f"no answer within {duration(timeout)}", "not asked, because --timeout ran out"

    def without_verdict(target: DaemonTarget, cause: str, state: fleet.NodeState = "unreachable") -> NodeRow:
        return fleet.without_verdict(target.name, _address(target), state, cause, fail_on)

    def ask(target: DaemonTarget) -> NodeRow:
        began = time.monotonic()
        try:
            status = client.get(target.url, shape, timeout)
            return fleet.node_row(target.name, _address(target), narrowed(status, gpus) if gpus else status, fail_on)
        except remote.NoStatus as error:
            has_timed_out = error.http_status is None and time.monotonic() - began >= timeout
            return without_verdict(target, late if has_timed_out else error.cause)
        except CannotTell as error:  # The node has no GPU with that name.
            return without_verdict(target, str(error), "unknown")

    try:
        rows = run_each(ask, targets, timeout, at_once, deadline)
    except OSError as error:
        raise CannotTell(error.strerror) from None
    return [rows.get(target) or without_verdict(target, late if target in rows else unasked) for target in targets]


def _address(target: DaemonTarget) -> str:
    return remote.describe(target.url).removesuffix("/status.json")
