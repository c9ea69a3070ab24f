"""Asks many daemons in parallel, and gives each daemon only a short time to answer."""

from __future__ import annotations

import math
import resource
import time
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple, TypeVar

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

_MAX_AT_ONCE = 1024

T = TypeVar("T")


class NoAnswer(NamedTuple):
    """Why a daemon gave no usable document."""

    cause: str


class Patience(NamedTuple):
    """How long to wait for many daemons."""

    per_node: float  # seconds
    deadline: float  # for all nodes together, on the monotonic clock


def _requests_at_once() -> int:
    """Returns how many requests may be open at once, after raising this process's limit on open files for them."""
    # A request that has timed out may keep its socket open for a while, so two descriptors are needed for each.
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    soft = max(soft, min(hard, 2 * (_MAX_AT_ONCE + 8)))
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    return max(1, min(_MAX_AT_ONCE, soft // 2 - 8))


def ask_each(
    targets: Sequence[DaemonTarget],
    credentials: CredentialFiles,
    ask: Callable[[remote.Client, DaemonTarget, float], T],
    patience: Patience,
) -> list[T | NoAnswer]:
    """Calls `ask` for each target with a client and a timeout. Returns a result for each target, in the same order."""
    client, at_once = remote.Client(credentials, [target.url for target in targets]), _requests_at_once()
    # Limit each node's time, so that nodes which do not answer leave time for the nodes at the end of the list.
    time_per_node = (patience.deadline - time.monotonic()) / max(1, math.ceil(len(targets) / at_once))
    timeout = max(remote.SHORTEST_WAIT, min(patience.per_node, time_per_node))
    late, unasked = NoAnswer(f"no answer within {duration(timeout)}"), NoAnswer("not asked, because --timeout ran out")

    def ask_one(target: DaemonTarget) -> T | NoAnswer:
        began = time.monotonic()
        try:
            return ask(client, target, timeout)
        except remote.NoStatus as error:
            has_timed_out = error.http_status is None and time.monotonic() - began >= timeout
            return late if has_timed_out else NoAnswer(error.cause)

    try:
        results = run_each(ask_one, targets, timeout, at_once, patience.deadline)
    except OSError as error:
        raise CannotTell(error.strerror) from None
    return [results.get(target) or (late if target in results else unasked) for target in targets]


def ask_fleet(
    targets: Sequence[DaemonTarget],
    credentials: CredentialFiles,
    gpus: list[str],
    fail_on: Collection[str],
    patience: Patience,
) -> list[NodeRow]:
    """Returns a row of `check` for each target, even if the target gave no answer.

    `gpus` and `fail_on` are the values of the flags --gpus and --fail-on.
    """
    shape = Shape(Status)

    def without_verdict(target: DaemonTarget, cause: str, state: fleet.NodeState = "unreachable") -> NodeRow:
        return fleet.without_verdict(target.name, _address(target), state, cause, fail_on)

    def ask(client: remote.Client, target: DaemonTarget, timeout: float) -> NodeRow:
        status = client.get(target.url, shape, timeout)
        try:
            return fleet.node_row(target.name, _address(target), narrowed(status, gpus) if gpus else status, fail_on)
        except CannotTell as error:  # The node has no GPU with that name.
            return without_verdict(target, str(error), "unknown")

    rows = zip(targets, ask_each(targets, credentials, ask, patience), strict=True)
    return [without_verdict(target, row.cause) if isinstance(row, NoAnswer) else row for target, row in rows]


def _address(target: DaemonTarget) -> str:
    return remote.describe(target.url).removesuffix("/status.json")
