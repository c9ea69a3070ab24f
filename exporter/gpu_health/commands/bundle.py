"""The `bundle` command, which writes one archive with the information that a vendor needs for a support ticket.

The command creates no CUDA context. A source that does not answer in time is left out of the archive.
"""

from __future__ import annotations

import asyncio
import contextlib
import io
import json
import os
import platform
import tarfile
import time
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from gpu_health import __version__
from gpu_health.children.launcher import Launcher
from gpu_health.client.local import watching
from gpu_health.client.setup import NodeSetup, set_up_node
from gpu_health.common.errors import UserError
from gpu_health.common.files import read_text
from gpu_health.common.node_name import node_name
from gpu_health.common.text import iso_time, printable
from gpu_health.common.threads import in_background
from gpu_health.config import loading
from gpu_health.config.arguments import Parser
from gpu_health.config.settings import Settings
from gpu_health.history import database, reader, selecting
from gpu_health.history.entries import without_names
from gpu_health.history.query import Query
from gpu_health.model import selection
from gpu_health.model.facts import Identity
from gpu_health.model.history import HistoryDocument, HistoryEvent
from gpu_health.model.snapshot import Snapshot
from gpu_health.model.status import GpuStatus, Status
from gpu_health.monitor import state_file
from gpu_health.monitor.role import PROBE
from gpu_health.outputs import history_text, status_document, terminal
from gpu_health.sources import host, kmsg, nvidia_smi
from gpu_health.state.folder import StateFolder

_EVENTS_IN_SUMMARY = 30
_COUNTERS = (
    *("ecc", "remap", "retired", "sram", "unrepairable", "recovery_action", "inforom"),
    *("pcie_link", "pcie_replays", "nvlink", "temperature_celsius"),
)
_TIMEOUT = 15.0
_MAX_EVENTS, _MAX_LINES = 10_000, 5000
_DMI = ("sys_vendor", "product_name", "product_serial", "bios_version")
_BETWEEN_POLLS = 0.5  # The slow readings, such as the memory error counters, come with the second poll.


@dataclass(frozen=True)
class CardReport:
    """Everything that the bundle says about one card."""

    identity: Identity
    status: GpuStatus | None  # None if the card is no longer in the node
    history: HistoryDocument | None
    nvidia_smi: str


@dataclass(frozen=True)
class Bundle:
    """The contents of a bundle, before they are written as files."""

    unix: float
    host: Mapping[str, str]
    status: Status
    cards: Sequence[CardReport]
    node_history: Sequence[HistoryEvent]
    kernel_log: Sequence[str]
    missing_parts: Sequence[str]  # a line for each part that could not be collected, with the cause


def archive(bundle: Bundle, folder: str) -> bytes:
    """Returns the bundle as a .tar.gz archive whose files are all inside `folder`."""
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz") as tar:
        for name, text in _files(bundle):
            data, member = text.encode(errors="replace"), tarfile.TarInfo(f"{folder}/{name}")
            member.size, member.mtime = len(data), int(bundle.unix)
            tar.addfile(member, io.BytesIO(data))
    return packed.getvalue()


def _files(bundle: Bundle) -> Iterator[tuple[str, str]]:
    """Yields the name and the text of each file in the archive. The summary comes first."""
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
    """Yields the lines of summary.txt, which the command also prints."""
    simulated = " SIMULATED: this is the demo's node." if bundle.status["demo"] else ""
    yield f"Made by gpu-health-exporter {__version__} at {iso_time(bundle.unix)}.{simulated}"
    yield ""
    yield from _fields(bundle.host)
    for condition in bundle.status["conditions"]:
        yield terminal.line(f"The node has {condition['reason']}: {condition['message']}")
    for card in bundle.cards:
        yield ""
        yield from _card_summary(card)
    if bundle.missing_parts:
        yield from ("", "Not in this bundle:", *(terminal.line(f"  {line}") for line in bundle.missing_parts))


def _fields(fields: Mapping[str, object], indent: str = "") -> Iterator[str]:
    width = max(map(len, fields), default=0) + 1
    return (terminal.line(f"{indent}{name + ':':{width}} {value}") for name, value in fields.items())


def _card_summary(card: CardReport) -> Iterator[str]:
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
        notable = _most_notable(events)
        yield from ("", terminal.line(f"History: {card.history['answer']}"))
        yield from history_text.table(notable)
        if lines := list(_kernel_lines(notable)):
            yield from ("", "Kernel lines:", *lines)


def _most_notable(events: Sequence[HistoryEvent]) -> list[HistoryEvent]:
    """Returns the events for the summary, in their order. The Xids that programs cause only fill the remaining room."""

    def importance(place: int) -> tuple[bool, bool, int]:
        return events[place]["finding"] == "hardware", events[place]["severity"] not in ("application", "info"), place

    places = (place for place, event in enumerate(events) if event["kind"] != "state")
    return [events[place] for place in sorted(sorted(places, key=importance)[-_EVENTS_IN_SUMMARY:])]


def _counters(readings: Mapping[str, float]) -> dict[str, str]:
    return {name: f"{value:.15g}" for name, value in readings.items() if any(word in name for word in _COUNTERS)}


def _kernel_lines(events: Sequence[HistoryEvent]) -> Iterator[str]:
    return (terminal.line(f"{event['time']} {event['line']}") for event in events if event["line"])


def run(argv: list[str], launcher: Launcher) -> int:
    parser = Parser(
        "bundle",
        epilog="The bundle contains serial numbers and the ids of jobs and pods.\n"
        "It contains no command lines, user names or process names.\n"
        "Exit status: 0 on success; 1 if it can't write the file, or there is no such GPU.",
    )
    parser.add_gpus("Only these cards. You can name a card that is no longer in the node.")
    parser.add_argument(
        "--output", type=Path, metavar="FILE", help="The file to write. Default: gpu-bundle-HOST-TIME.tar.gz."
    )
    parser.add_timeout(_TIMEOUT)
    loading.add_flags(parser, shown=False)
    arguments = parser.parse_args(argv)
    settings = loading.load(arguments).model_copy(update={"owners_names": False})
    name = f"gpu-bundle-{node_name().partition('.')[0]}-{time.strftime('%Y%m%dT%H%M%SZ', time.gmtime())}"
    output: Path = arguments.output or Path(f"{name}.tar.gz")
    with set_up_node(settings, launcher, PROBE) as node_setup:
        if node_setup.demo and settings.is_demo_without_folder:
            node_setup.demo.with_past()
        gathered = asyncio.run(_gather(node_setup, arguments.gpus, arguments.timeout))
    _write(output, archive(gathered, name))
    print(*summary(gathered), f"\nWrote {printable(output, 4096)}.", sep="\n")
    return 0


def _write(path: Path, data: bytes) -> None:
    """Writes the archive, and deletes the file if the write fails halfway.

    A new file is readable only by its owner, like the history file.
    """
    try:
        with open(path, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            try:
                file.write(data)
                file.flush()
            except OSError:
                if path.is_file():
                    path.unlink()
                raise
    except OSError as error:
        raise UserError(f"{printable(path, 4096)}: {error.strerror}") from None


async def _gather(node_setup: NodeSetup, names: list[str], timeout: float) -> Bundle:
    settings, deadline = node_setup.settings, time.monotonic() + timeout
    snapshot = await _take_snapshot(node_setup, timeout / 2)
    document = status_document.document(snapshot, node_setup.launcher.simulated)
    missing_parts = (
        [] if snapshot.ready else ["some GPU readings: the driver did not answer in time; try a longer --timeout"]
    )
    cards = _pick_cards(snapshot, _known_cards(StateFolder(settings.state_path)), names)
    histories, node_history = _histories(settings.state_path, cards, missing_parts)
    kernel_log = _kernel_log(settings, missing_parts)
    statuses = [
        next(
            (gpu for gpu in document["gpus"] if gpu["pci_bus_id"] == card.address and gpu["uuid"] in ("", card.uuid)),
            None,
        )
        for card in cards
    ]
    time_left = max(1, deadline - time.monotonic() - 1)
    reports = await asyncio.gather(
        *(
            _nvidia_smi(card, _why_not_smi(node_setup, snapshot, bool(gpu)), time_left, missing_parts)
            for card, gpu in zip(cards, statuses, strict=True)
        )
    )
    document["gpus"] = [gpu for gpu in statuses if gpu]
    # These lists would cover only the few seconds of this command.
    document["history"], document["recent_xids"], document["recent_probes"] = [], [], []
    card_reports = list(map(CardReport, cards, statuses, histories, reports))
    about_host = _host_details(settings, snapshot, missing_parts)
    return Bundle(time.time(), about_host, document, card_reports, node_history, kernel_log, missing_parts)


async def _take_snapshot(node_setup: NodeSetup, timeout: float) -> Snapshot:
    """Polls the GPUs, twice if there is time, and returns the snapshot."""
    deadline = time.monotonic() + timeout
    async with watching(node_setup, timeout) as monitor:
        if (time_left := deadline - time.monotonic() - _BETWEEN_POLLS) > 0:
            await asyncio.sleep(_BETWEEN_POLLS)
            polls = (monitor.poll_now(gpu.identity.address) for gpu in monitor.refresh().gpus if gpu.poll)
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(asyncio.gather(*polls), time_left)
        return await monitor.final_snapshot()


def _known_cards(folder: StateFolder) -> list[Identity]:
    """Returns the cards that the history and the state file know. The most recent cards come last."""
    cards: list[Identity] = []
    with contextlib.suppress(OSError, database.Damaged), database.reading(folder.path / database.FILE_NAME) as db:
        cards += reversed(list(selecting.cards(db)))
    with contextlib.suppress(OSError, ValueError):
        saved = state_file.read(folder)
        cards += [card.identity for card in sorted(saved.cards if saved else (), key=lambda card: card.is_seated)]
    return cards


def _pick_cards(snapshot: Snapshot, remembered: Sequence[Identity], names: Sequence[str]) -> list[Identity]:
    """Returns the named cards, or all present and missing cards if none is named.

    A card that does not answer is assumed to be the last card that was seen in its slot.
    """
    by_slot = {card.address: card for card in remembered if card.uuid}
    present = [
        card if card.uuid or card.address not in by_slot else _as_remembered(card, by_slot[card.address])
        for card in (gpu.identity for gpu in snapshot.facts.gpus)
    ]
    picked = [] if names else [*present, *snapshot.facts.absent_cards]
    for name in names:
        is_present = any(selection.matches(card, name) for card in present)
        earlier = [] if is_present else [card for card in remembered if selection.matches(card, name)]
        try:
            picked += earlier[-1:] or selection.pick(present, [name])
        except LookupError as error:
            raise UserError(str(error)) from None
    return list({card.uuid or card.address: card for card in picked}.values())


def _as_remembered(unnamed: Identity, earlier: Identity) -> Identity:
    return earlier if unnamed.index is None else replace(earlier, index=unnamed.index)


def _histories(
    folder: Path, cards: Sequence[Identity], missing_parts: list[str]
) -> tuple[Sequence[HistoryDocument | None], list[HistoryEvent]]:
    """Returns the history of each card, and the events of the node. A failure is added to `missing_parts`."""
    try:
        with database.reading(folder / database.FILE_NAME) as db:
            queries = (Query(gpus=(card.uuid or card.address or str(card.index),), limit=_MAX_EVENTS) for card in cards)
            histories = [reader.with_old_faults(db, query, time.time()) for query in queries]
            return histories, reader.of_the_node(db, _MAX_EVENTS)
    except (OSError, database.Damaged) as error:
        hint = "; run this as root" if isinstance(error, PermissionError) else ""
        missing_parts.append(f"the history: {getattr(error, 'strerror', None) or error}{hint}")
        return [None] * len(cards), []


def _kernel_log(settings: Settings, missing_parts: list[str]) -> list[str]:
    """Returns the driver's lines from the kernel log. Of a long log, it returns the first and the last lines.

    The first lines are kept because the first error is usually the cause, and a flood of later errors must not hide it.
    """
    first: list[str] = []
    last: deque[str] = deque(maxlen=_MAX_LINES)
    try:
        for seconds, text in kmsg.driver_lines(settings.kmsg_path, time.monotonic() + 3):
            (first if len(first) < _MAX_LINES else last).append(f"[{seconds:12.6f}] {without_names(text)}")
    except OSError as error:
        missing_parts.append(f"this boot's kernel log: {settings.kmsg_path}: {error.strerror}")
    return [*first, *(["[...]"] if len(last) == _MAX_LINES else []), *last]


def _why_not_smi(node_setup: NodeSetup, snapshot: Snapshot, is_present: bool) -> str:
    """Returns why nvidia-smi must not be run for a card, or "" if it may be run."""
    if node_setup.launcher.simulated:
        return "these GPUs are simulated"
    if snapshot.facts.paused:
        return "the exporter is paused, so it must not use the driver"
    return "" if is_present else "the card is no longer in the node"


async def _nvidia_smi(card: Identity, why_not: str, timeout: float, missing_parts: list[str]) -> str:
    if not why_not:
        try:
            return await in_background(lambda: nvidia_smi.full_report(card.address or str(card.index), timeout))
        except OSError as error:
            why_not = error.strerror or str(error)
    missing_parts.append(f"nvidia-smi -q for {card}: {why_not}")
    return ""


def _machine_details(sysfs: Path, missing_parts: list[str]) -> dict[str, str]:
    """Returns what the firmware says about the machine. What can't be read is added to `missing_parts`."""
    folder = sysfs / "class/dmi/id"
    if not os.path.isdir(folder):
        missing_parts.append(f"the machine's model, serial and BIOS: there is no {folder}, as on some virtual machines")
        return {}
    if os.path.exists(serial := folder / "product_serial") and not os.access(serial, os.R_OK):
        missing_parts.append("the machine's serial: Permission denied; run this as root")
    dmi = {name: read_text(folder / name).strip() for name in _DMI}
    return {
        "Machine": f"{dmi['sys_vendor']} {dmi['product_name']}".strip(),
        "Machine's serial": dmi["product_serial"],
        "BIOS": dmi["bios_version"],
    }


def _host_details(settings: Settings, snapshot: Snapshot, missing_parts: list[str]) -> dict[str, str]:
    driver = snapshot.facts.driver
    known = {
        "Host": node_name(),
        **_machine_details(settings.path_sysfs, missing_parts),
        "Kernel": f"{platform.release()} {platform.machine()}",
        "Driver": driver.version
        or host.module_version(settings.path_procfs, settings.path_sysfs)
        or _saved_driver_version(settings),
        "CUDA": driver.cuda_version,
    }
    return {name: value or "unknown" for name, value in known.items()}


def _saved_driver_version(settings: Settings) -> str:
    """Returns the driver version that the daemon saved.

    This is needed if the driver hangs and the command runs in a container that can't see the kernel module.
    """
    with contextlib.suppress(OSError, ValueError):
        if saved := state_file.read(StateFolder(settings.state_path)):
            return saved.driver_version
    return ""
