"""What an exporter said, cut down to the keys that the controller reads."""

from collections.abc import Iterator
from typing import Annotated, NamedTuple, cast

import msgspec
from typing_extensions import TypedDict

from gpu_health.common.text import parse_time
from gpu_health.kubernetes.record import Fault, Summary
from gpu_health.model.facts import MAX_GPUS
from gpu_health.model.status import Status
from gpu_health.status import findings
from gpu_health.status.findings import Card

_Name = Annotated[str, msgspec.Meta(max_length=128)]
_Reason = Annotated[str, msgspec.Meta(pattern=r"^[a-z][a-z0-9_]{0,63}\Z")]
_Time = Annotated[str, msgspec.Meta(pattern=r"^[0-9]{4}-[0-9]{2}-[0-9]{2}T[0-9]{2}:[0-9]{2}:[0-9]{2}(\.[0-9]{3})?Z\Z")]


class Owner(TypedDict, total=False):
    pod_uid: _Name
    pod_namespace: _Name
    pod_name: Annotated[str, msgspec.Meta(max_length=256)]


class _Condition(TypedDict):
    reason: _Reason
    effect: str
    action: str
    makes_unfit: bool
    since: _Time
    message: str
    fix: str


class _Probe(TypedDict):
    success: bool | None
    last_success: _Time | None
    error: dict[str, object] | None
    skipped: _Name | None


class _Device(TypedDict):
    state: str
    conditions: list[_Condition]
    processes: list[Owner]
    allocations: list[Owner]
    probe: _Probe | None


class _Instance(_Device):
    mig_uuid: _Name


class _Names(TypedDict):
    gpu: int | None
    uuid: _Name
    pci_bus_id: _Name


class _Gpu(_Names, _Device):
    mig_instances: list[_Instance]


class _Stamp(TypedDict):
    time: str


class _Status(TypedDict):
    node: str
    demo: bool
    time: _Time
    ready: bool
    fit: bool | None
    conditions: list[_Condition]
    gpus: Annotated[list[_Gpu], msgspec.Meta(max_length=MAX_GPUS)]
    history: list[_Stamp]
    recent_xids: list[_Stamp]


class Entry(_Names):
    """Of the exporter's history."""

    time: _Time
    kind: str
    reason: str
    xid: int | None
    severity: str
    summary: str
    detail: str
    owners: list[Owner]


class _History(TypedDict):
    events: list[Entry]


class Reading(NamedTuple):
    status: Status  # with only the keys above
    time: float  # by the node's clock
    node: str  # empty if the exporter doesn't say
    news: int  # changes when the exporter's history may have
    history: tuple[Entry, ...] = ()  # read only then


def parse_status(body: bytes) -> Reading:
    """Raises ValueError."""
    status = msgspec.json.decode(body, type=_Status)
    news = hash(tuple(each["time"] for each in (*status["history"], *status["recent_xids"])))
    status["history"] = status["recent_xids"] = []
    for device in (each for gpu in status["gpus"] for each in (gpu, *gpu["mig_instances"])):
        probe = device["probe"]
        for time in filter(None, [probe and probe["last_success"], *(each["since"] for each in device["conditions"])]):
            parse_time(time)  # the pattern lets a 13th month through
    for condition in status["conditions"]:
        parse_time(condition["since"])
    return Reading(cast(Status, status), parse_time(status["time"]), status["node"], news)


def parse_history(body: bytes) -> tuple[Entry, ...]:
    """Raises ValueError."""
    return tuple(entry for entry in msgspec.json.decode(body, type=_History)["events"] if parse_time(entry["time"]) > 0)


def why_no_verdict(status: Status, had_gpus: bool) -> Summary | None:
    """Where there is a cause, the node is neither tainted nor let back."""
    if status["demo"]:
        return Summary("Unknown", "Demo", "The exporter runs the demo, whose GPUs are simulated.")
    if findings.is_paused(status):
        return Summary("Unknown", "Paused", "The exporter has let go of the driver on request.")
    if not status["ready"]:
        return Summary("Unknown", "Starting", "The exporter's first poll is not over.")
    # The exporter forgets its GPUs at a reboot, but the controller remembers that the node had some.
    if not status["gpus"] and status["fit"] is None and not (had_gpus and faults(status)):
        return Summary("Unknown", "NoGPUs", "The exporter knows no NVIDIA GPU on this node.")
    return None


def faults(status: Status) -> list[Fault]:
    return [Fault(found.what, found.card) for found in findings.faults(status, ())]


def unknowns(status: Status) -> Iterator[Fault]:
    """What the exporter can't see, in the form of faults."""
    node_wide = [Fault(each["reason"]) for each in status["conditions"] if each["effect"] == "unknown"]
    yield from node_wide
    for gpu in () if node_wide else status["gpus"]:
        if gpu["state"] == "unknown":
            reasons = (each["reason"] for each in gpu["conditions"] if each["effect"] == "unknown")
            yield Fault(next(reasons, "unknown"), Card.of(gpu))
