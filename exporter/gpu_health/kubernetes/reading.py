"""Parses an exporter's status and history, keeping only the keys that the controller reads."""

from typing import Annotated, Literal, NamedTuple, cast

import msgspec
from typing_extensions import TypedDict

from gpu_health.common.text import parse_time
from gpu_health.kubernetes.record import Fault, NodeCondition
from gpu_health.model.facts import MAX_GPUS, Severity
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


class _StatusOfAnyRelease(msgspec.Struct):
    gpus: msgspec.Raw
    fit: bool | msgspec.UnsetType | None = msgspec.UNSET


class Entry(_Names):
    """One entry of the exporter's history."""

    time: _Time
    kind: str
    reason: str
    xid: int | None
    severity: Severity | Literal[""]
    makes_unfit: bool
    detail: str
    owners: list[Owner]


class _History(TypedDict):
    events: list[Entry]


class Reading(NamedTuple):
    """One answer of an exporter."""

    status: Status  # it has only the keys that _Status lists
    time: float  # by the node's clock
    node: str  # the node's name, or empty if the exporter doesn't know it
    history_stamp: int  # changes whenever the exporter's history may have new entries
    history: tuple[Entry, ...] = ()  # fetched only for a short time after `history_stamp` changes, else empty


class ExporterTooOld(Exception):
    """The status document has no `fit`, so it does not say whether the node should take jobs."""


def parse_status(body: bytes) -> Reading:
    """Parses /status.json. Raises ExporterTooOld, or ValueError if the body is not a valid status document."""
    try:
        status = msgspec.json.decode(body, type=_Status)
    except msgspec.ValidationError:
        if msgspec.json.decode(body, type=_StatusOfAnyRelease).fit is msgspec.UNSET:
            raise ExporterTooOld from None
        raise
    history_stamp = hash(tuple(each["time"] for each in (*status["history"], *status["recent_xids"])))
    status["history"] = status["recent_xids"] = []
    # The pattern for times accepts a 13th month. Such a time must fail here, and not later in a decision.
    for device in (each for gpu in status["gpus"] for each in (gpu, *gpu["mig_instances"])):
        probe = device["probe"]
        for time in filter(None, [probe and probe["last_success"], *(each["since"] for each in device["conditions"])]):
            parse_time(time)
    for condition in status["conditions"]:
        parse_time(condition["since"])
    return Reading(cast(Status, status), parse_time(status["time"]), status["node"], history_stamp)


def parse_history(body: bytes) -> tuple[Entry, ...]:
    """Parses /history.json. Raises ValueError if the body is not a valid history."""
    return tuple(entry for entry in msgspec.json.decode(body, type=_History)["events"] if parse_time(entry["time"]) > 0)


def why_no_verdict(status: Status, had_gpus: bool) -> NodeCondition | None:
    """Returns the node condition for a status that must neither add nor lift a taint, and None for any other status."""
    if status["demo"]:
        return NodeCondition("Unknown", "Demo", "The exporter runs the demo, whose GPUs are simulated.")
    if findings.is_paused(status):
        return NodeCondition("Unknown", "Paused", "The exporter is paused, so it is not checking the GPUs.")
    if not status["ready"]:
        return NodeCondition("Unknown", "Starting", "The exporter has not finished its first check of the GPUs.")
    # The exporter forgets its GPUs at a reboot, but the controller remembers that the node had some.
    if not status["gpus"] and status["fit"] is None and not (had_gpus and faults_in(status)):
        return NodeCondition("Unknown", "NoGPUs", "The exporter has found no NVIDIA GPU on this node.")
    return None


def faults_in(status: Status) -> list[Fault]:
    """Returns the conditions of the node and its GPUs that the exporter has marked with `makes_unfit`."""
    return [Fault(found.what, found.card) for found in findings.faults(status, ())]


def unknowns_in(status: Status) -> list[Fault]:
    """Returns the reasons why the exporter can't see the GPUs.

    If there are reasons for the whole node, only those are returned. Otherwise there is one for each unknown GPU.
    """
    if node_wide := [Fault(each["reason"]) for each in status["conditions"] if each["effect"] == "unknown"]:
        return node_wide
    unknowns = []
    for gpu in status["gpus"]:
        if gpu["state"] == "unknown":
            reasons = (each["reason"] for each in gpu["conditions"] if each["effect"] == "unknown")
            unknowns.append(Fault(next(reasons, "unknown"), Card.of(gpu)))
    return unknowns
