"""Converts the NVML worker's messages into typed values, and makes their text safe to print."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple

from gpu_health.children.nvml import protocol
from gpu_health.common.text import printable
from gpu_health.model.facts import NVML_COMPUTE_MODES, ComputeMode, Identity, Memory
from gpu_health.model.reading_keys import ReadingKey
from gpu_health.sources.child import Decoder

DECODER: Decoder[protocol.Message] = Decoder(protocol.Message)


class RawUsage(NamedTuple):
    """The use of a GPU or MIG instance as NVML reports it, which includes the exporter's own probe."""

    mode: ComputeMode | None
    memory: Memory | None
    processes: Mapping[int, int | None] | None  # the bytes of memory that each pid uses
    graphics: Mapping[int, int | None]  # the same for graphics processes, which may also be in `processes`
    os_managed: bool = False  # whether the memory is a NUMA node, which the kernel also uses, for example as cache
    siblings: Mapping[int, int | None] = {}  # processes of other compute instances that share the memory


class RawInstance(NamedTuple):
    uuid: str
    profile: str
    gpu_instance: int
    compute_instance: int
    usage: RawUsage
    telemetry: Mapping[ReadingKey, float]
    first_slice: int | None = None


class RawPoll(NamedTuple):
    began: float
    took: float
    usage: RawUsage
    mig: bool | None
    mig_pending: bool | None
    instances: tuple[RawInstance, ...]
    telemetry: Mapping[ReadingKey, float]
    erring: frozenset[ReadingKey] = frozenset()  # the readings whose calls gave an error
    scraped_at: float = math.inf  # Some readings are refreshed only for a scrape. This is the time of their refresh.


def _usage(usage: protocol.Usage) -> RawUsage:
    memory, processes, mode = usage["memory"], usage["processes"], usage["mode"]
    return RawUsage(
        None if mode is None else NVML_COMPUTE_MODES.get(mode),
        Memory(**memory) if memory else None,
        None if processes is None else dict(processes),
        dict(usage["graphics"]),
        usage["os_managed"],
    )


def _instance(instance: protocol.Instance) -> RawInstance:
    return RawInstance(
        printable(instance["uuid"]),
        printable(instance["profile"]),
        instance["gpu_instance"],
        instance["compute_instance"],
        _usage(instance["usage"]),
        instance["telemetry"],
        instance["first_slice"],
    )


def identity(message: protocol.Identity) -> Identity:
    return Identity(
        printable(message["address"]),
        message["index"],
        printable(message["uuid"]),
        printable(message["name"]),
        printable(message["serial"]),
        printable(message["vbios"]),
        message["minor"],
        printable(message.get("part_number", "")),
    )


def poll(message: protocol.Poll) -> RawPoll:
    # An instance that is listed twice is kept once.
    instances = {instance.uuid: instance for instance in map(_instance, message["instances"])}
    return RawPoll(
        message["began"],
        message["took"],
        _usage(message["usage"]),
        message["mig"],
        message["mig_pending"],
        tuple(instances.values()),
        message["telemetry"],
        frozenset(message["erring"]),
        message["scraped_at"],
    )
