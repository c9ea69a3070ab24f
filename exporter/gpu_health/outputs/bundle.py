"""What a vendor asks for, as the files of one archive. The summary comes first."""

from __future__ import annotations

import io
import json
import tarfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from gpu_health import __version__
from gpu_health.model.facts import Identity
from gpu_health.model.history import HistoryDocument, HistoryEvent
from gpu_health.model.status import GpuStatus, Status
from gpu_health.outputs import history_text, terminal
from gpu_health.text import iso_time

_EVENTS_IN_SUMMARY = 30
_COUNTERS = ("ecc", "remap", "retired", "sram", "pcie_link", "pcie_replays", "nvlink", "temperature_celsius", "inforom")


@dataclass(frozen=True)
class CardReport:
    identity: Identity
    status: GpuStatus | None  # None if it is no longer in the node
    history: HistoryDocument | None
    nvidia_smi: str


@dataclass(frozen=True)
class Bundle:
    unix: float
    host: Mapping[str, str]
    status: Status
    cards: Sequence[CardReport]
    node_history: Sequence[HistoryEvent]
    kernel_log: Sequence[str]
    lacking: Sequence[str]  # what could not be had, and why


def archive(bundle: Bundle, folder: str) -> bytes:
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz") as tar:
        for name, text in _files(bundle):
            data, member = text.encode(errors="replace"), tarfile.TarInfo(f"{folder}/{name}")
            member.size, member.mtime = len(data), int(bundle.unix)
            tar.addfile(member, io.BytesIO(data))
    return packed.getvalue()


def _files(bundle: Bundle) -> Iterator[tuple[str, str]]:
    yield "summary.txt", "".join(f"{line}\n" for line in summary(bundle))
    yield "status.json", json.dumps(bundle.status, indent=2)
    yield "kernel-log.txt", "".join(f"{line}\n" for line in bundle.kernel_log)
    yield "node-history.json", json.dumps(bundle.node_history, indent=2)
    for card in bundle.cards:
        name = "".join(char if char.isalnum() else "-" for char in card.identity.uuid or card.identity.address)
        if card.history:
            yield f"{name}/history.json", json.dumps(card.history, indent=2)
            yield f"{name}/kernel-lines.txt", "".join(f"{line}\n" for line in _kernel_lines(card.history["events"]))
        if card.nvidia_smi:
            yield f"{name}/nvidia-smi-q.txt", card.nvidia_smi


def summary(bundle: Bundle) -> Iterator[str]:
    simulated = " SIMULATED: this is the demo's node." if bundle.status["demo"] else ""
    yield f"Made by gpu-health-exporter {__version__} at {iso_time(bundle.unix)}.{simulated}"
    yield ""
    yield from _fields(bundle.host)
    for condition in bundle.status["conditions"]:
        yield terminal.line(f"The node has {condition['reason']}: {condition['message']}")
    for card in bundle.cards:
        yield ""
        yield from _card(card)
    if bundle.lacking:
        yield from ("", "Not in this bundle:", *(terminal.line(f"  {line}") for line in bundle.lacking))


def _fields(fields: Mapping[str, object], indent: str = "") -> Iterator[str]:
    width = max(map(len, fields), default=0) + 1
    return (terminal.line(f"{indent}{name + ':':{width}} {value}") for name, value in fields.items())


def _card(card: CardReport) -> Iterator[str]:
    gpu, status = card.identity, card.status
    yield terminal.line(f"== {gpu} ==")
    known = {
        "Model": gpu.name,
        "Serial": gpu.serial,
        "Part number": gpu.part_number,
        "UUID": gpu.uuid,
        "PCI address": gpu.address,
        "VBIOS": gpu.vbios,
        "State": status["state"] if status else "no longer in the node",
    }
    yield from _fields({name: value or "unknown" for name, value in known.items()})
    for condition in status["conditions"] if status else ():
        yield terminal.line(f"  {condition['reason']} since {condition['since']}: {condition['message']}")
    events = card.history["events"] if card.history else []
    if counters := _counters(status["telemetry"] if status else {}):
        yield from ("", "Counters:", *_fields(counters, "  "))
    if fault := next((event for event in reversed(events) if event["kind"] == "fault" and event["counters"]), None):
        yield from (
            "",
            f"Counters just before the fault at {fault['time']}:",
            *_fields(_counters(fault["counters"]), "  "),
        )
    if status and status["xids"]:
        counts = {f"Xid {xid['xid']} ({xid['severity']})": xid["count"] for xid in status["xids"]}
        yield from ("", "Xids in this boot:", *_fields(counts, "  "))
    if card.history:
        notable = [event for event in events if event["kind"] != "state"][-_EVENTS_IN_SUMMARY:]
        yield from ("", terminal.line(f"History: {card.history['answer']}"))
        yield from history_text.table(notable) if notable else ()
        if lines := list(_kernel_lines(notable)):
            yield from ("", "Kernel lines:", *lines)


def _counters(readings: Mapping[str, float]) -> dict[str, str]:
    return {name: f"{value:.15g}" for name, value in readings.items() if any(word in name for word in _COUNTERS)}


def _kernel_lines(events: Sequence[HistoryEvent]) -> Iterator[str]:
    return (terminal.line(f"{event['time']} {event['line']}") for event in events if event["line"])
