"""Shows the outcome of `qualify` as a table or as JSON, and its progress as one line on a terminal."""

from __future__ import annotations

import asyncio
import contextlib
import os
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import asdict

from gpu_health.children.stress.measurements import Measurements, PeerLink, Stage, TransferResult, WrongData
from gpu_health.common.text import duration, listed, printable, with_prefix
from gpu_health.common.threads import in_background
from gpu_health.model.qualification import QualifyOutcome, Speed
from gpu_health.outputs.terminal import line, paint, paragraph, table
from gpu_health.qualify import speed
from gpu_health.qualify.model import HealthReadings, JudgedTarget, RunResult
from gpu_health.status.summary import CANNOT_TELL, FAILED

_BAR = 20
_STDERR = 2
_WIPE = "\r\033[K"
# For each outcome: the word that is shown, and the state whose colour the word takes.
_OUTCOMES: dict[QualifyOutcome, tuple[str, str]] = {
    "passed": ("passed", "ready"),
    "slow": ("slow", "degraded"),
    "failed": ("failed", "unavailable"),
    "cant_tell": ("can't tell", "unknown"),
}
_COLUMNS: dict[str, Speed] = {
    "MEMORY": "memory",
    "TO GPU": "host_to_gpu",
    "TO HOST": "gpu_to_host",
    "PEER": "peer",
    "FP32": "fp32",
    "TENSOR": "tensor",
}


def text(run: RunResult, judged: Sequence[JudgedTarget], exit_status: int, headline: str) -> Iterator[str]:
    is_slow = any(result.outcome == "slow" for _, result in judged)
    usual = "degraded" if is_slow else "ready"
    yield paint(line(headline), {FAILED: "unavailable", CANNOT_TELL: "unknown"}.get(exit_status, usual))
    if rows := list(map(_row, judged)):
        headings = [heading for heading in rows[0] if any(row[heading] for row in rows)]
        yield ""
        yield from table(headings, ([row[heading] for heading in headings] for row in rows))
    alike: dict[tuple[QualifyOutcome, str, str], list[str]] = {}
    for target, result in judged:
        if result.message:
            alike.setdefault((result.outcome, result.cause, result.message), []).append(str(target))
    for (outcome, cause, message), names in alike.items():
        word, state = _OUTCOMES[outcome]
        yield ""
        yield paint(line(f"{', '.join(names)}: {word}{cause and f' ({cause})'}"), state)
        yield paragraph(message, "  ")
    if run.notes:
        yield ""
        yield from map(paragraph, run.notes)


def _row(judged: JudgedTarget) -> dict[str, str]:
    (target, result), readings = judged, judged.target.readings
    speeds = _speeds(judged)
    return {
        "GPU": str(target.gpu).removeprefix("GPU "),
        "MIG INSTANCE": target.instance,
        "RESULT": "not tested" if target.refusal and result.outcome != "failed" else _OUTCOMES[result.outcome][0],
        "TESTED": with_prefix(target.measured.memory.tested, "B") if target.measured.memory else "",
        **{name: speed.shown(key, speeds[key]) if key in speeds else "" for name, key in _COLUMNS.items()},
        "CLOCK": f"{readings.clock / 1e6:.0f} MHz" if readings.clock else "",
        "POWER": f"{readings.power:.0f} W" if readings.power else "",
        "HEAT": f"{readings.hottest:.0f} C" if readings.hottest else "",
    }


def _speeds(judged: JudgedTarget) -> dict[Speed, float]:
    """Returns the speeds for the table. They include the best peer speed, even where that speed is not judged."""
    rates = [link.transfer.rate for link in judged.target.measured.peers if link.transfer]
    peer: dict[Speed, float] = {"peer": max(rates)} if rates else {}
    return {**judged.result.speeds, **peer}


def document(run: RunResult, judged: Sequence[JudgedTarget], headline: str, demo: bool) -> dict[str, object]:
    return {
        "summary": headline,
        "demo": demo,
        "seconds": round(run.seconds, 3),
        "interrupted": run.interruption or None,
        "notes": run.notes,
        "gpus": [
            {
                "gpu": target.gpu.index,
                "uuid": target.gpu.uuid,
                "pci_bus_id": target.gpu.address,
                "mig_uuid": target.instance or None,
                "name": target.gpu.name,
                "tested": not target.refusal,
                "outcome": result.outcome,
                "cause": result.cause,
                "message": result.message,
                "setting": asdict(target.setting),
                **_passes(target.measured),
                "watched": None if target.refusal else _watched(target.readings),
            }
            for target, result in judged
        ],
    }


def _passes(measured: Measurements) -> dict[str, object]:
    memory, compute = measured.memory, measured.compute
    return {
        "memory": memory
        and {
            "free_bytes": memory.free,
            "tested_bytes": memory.tested,
            "capped": memory.capped,
            "bytes_per_second": memory.rate,
            "copy_bytes_per_second": memory.copy_rate,
            "wrong": _wrong(memory.wrong),
        },
        "host_to_gpu": _transfer(measured.to_gpu),
        "gpu_to_host": _transfer(measured.from_gpu),
        "compute": compute
        and {
            "operations_per_second": dict(compute.rates),
            "multiprocessors": compute.multiprocessors,
            "covered": compute.covered,
            "odd": list(map(asdict, compute.odd)),
            "known_answers": dict(compute.known_answers),
            "shared_memory_bytes": compute.shared_bytes,
        },
        "peers": list(map(_peer, measured.peers)),
        "failure": measured.failure and asdict(measured.failure),
    }


def _wrong(wrong: WrongData | None) -> dict[str, object] | None:
    """Describes wrong data for JSON. The 64-bit words are strings, because many JSON readers would round them."""
    if not wrong:
        return None
    first = [
        {
            "address": word.address,
            "expected": f"{word.expected:#018x}",
            "found": f"{word.found:#018x}",
            "bits": word.bits,
        }
        for word in wrong.first
    ]
    return {"words": wrong.count, "first": first} | ({"path": wrong.path} if wrong.path else {})


def _transfer(transfer: TransferResult | None) -> dict[str, object] | None:
    return {"bytes_per_second": transfer.rate, "wrong": _wrong(transfer.wrong)} if transfer else None


def _peer(link: PeerLink) -> dict[str, object]:
    transfer = _transfer(link.transfer) or {"bytes_per_second": None, "wrong": None}
    return {
        "to": link.destination,
        **transfer,
        "kernel_bytes": link.transfer and link.transfer.kernel_bytes,
        "failure": link.failure and asdict(link.failure),
    }


def _watched(readings: HealthReadings) -> dict[str, object]:
    return {
        "highest_temperature_celsius": readings.hottest,
        "highest_memory_temperature_celsius": readings.hottest_memory,
        "compute_power_watts": readings.power,
        "compute_clock_hertz": readings.clock,
        "slowdowns": readings.slowdowns,
        "ecc_corrected": readings.counters.growth.get("gpu_ecc_errors_total:corrected"),
        "ecc_uncorrected": readings.counters.growth.get("gpu_ecc_errors_total:uncorrected"),
        "counter_growth": readings.counters.growth,
        "xids": [seen._asdict() for seen in readings.xids],
    }


def describe(
    elapsed: float, seconds: float, stages: Collection[Stage], hottest: float | None, stopped: Sequence[str]
) -> str:
    """Returns the text of the progress line. `stopped` names the GPUs whose test has ended early."""
    filled = min(_BAR, int(_BAR * elapsed / seconds))
    parts = (
        f"[{'#' * filled:-<{_BAR}}] {duration(int(elapsed))} of {duration(seconds)}",
        f"stopped: {listed(stopped)}" if stopped else "",
        ", ".join(f"{stage} on {count}" for stage, count in Counter(stages).items()),
        f"hottest {hottest:.0f} C" if hottest else "",
    )
    return "  ".join(filter(None, parts))


class ProgressLine:
    """The line on the terminal that shows the progress.

    A thread writes the line. A blocked terminal, as after Ctrl-S, must not keep the test from stopping for a job.
    """

    def __init__(self) -> None:
        self._is_wanted = os.isatty(_STDERR) and os.environ.get("TERM") != "dumb"
        self._writing: asyncio.Future[None] | None = None
        self._shown = ""

    def show(self, text: str) -> None:
        if self._is_wanted and text != self._shown and not (self._writing and not self._writing.done()):
            self._shown, self._writing = text, in_background(lambda: _write(text))

    async def wipe(self) -> None:
        for _ in range(2):
            if self._writing:
                await asyncio.wait([self._writing], timeout=0.2)
            self.show("")


def _write(text: str) -> None:
    with contextlib.suppress(OSError):  # The terminal may have been closed.
        width = os.get_terminal_size(_STDERR).columns or 80
        os.write(_STDERR, (_WIPE + printable(text, width - 1)).encode())
