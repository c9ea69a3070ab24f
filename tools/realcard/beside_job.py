"""The two steps that run a job beside the daemon.

`job` checks the verdict at each stage of a job's life. `throughput` measures how much the daemon slows a job.
"""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Callable

from tools.realcard import scenes, status, vacancy
from tools.realcard.asking import HelperProcess, new_job
from tools.realcard.daemon import FAST_FLAGS, Daemon
from tools.realcard.session import Failed, Session, Skipped, wait_for
from tools.realcard.status import Document

_STAGE_SECONDS = 15
_DEFAULT_POLL_INTERVAL = 5.0  # Each measurement lasts this long, so that it includes one poll.


def _start_job(session: Session, read_status: Callable[[], Document]) -> tuple[HelperProcess, str]:
    """Starts a job on the first GPU that CUDA can see and nobody else uses. Returns the job and the GPU's UUID."""
    job = new_job(session)
    visible = job.ask("devices")  # Starting CUDA takes seconds, so it comes before the check for other users.
    obstacles: dict[str, str] = {}

    def first_free() -> str | None:
        document = read_status()
        for uuid in status.targets(document):
            if status.digits(uuid) in visible:
                obstacles[uuid] = status.why_not_free(document, uuid)
                if not obstacles[uuid]:
                    return uuid
        return None

    # One of the exporter's probes may be using the GPU for a moment.
    if uuid := wait_for(first_free, 1 if session.quick else 10):
        session.notes["job"] = {"uuid": uuid, **job.ask("start", visible.index(status.digits(uuid)))}
        return job, uuid
    reasons = "; ".join(f"{uuid}: {obstacle}" for uuid, obstacle in obstacles.items())
    raise Skipped(f"no job was started: {reasons or 'no GPU is listed by both CUDA and NVML'}")


def _is_in_use_and_not_probed(target: Document) -> bool:
    skipped = (target["probe"] or {}).get("skipped")
    return status.in_use(target) and skipped in ("in_use", "exclusive") and target["state"] != "unavailable"


def _is_full(target: Document) -> bool:
    reasons = {condition["reason"] for condition in target["conditions"]}
    return target["state"] != "unavailable" and bool(reasons & {"memory_full", "exclusive_held"})


def _is_free_and_probed(target: Document) -> bool:
    probe = target["probe"] or {}
    probed = probe.get("skipped") == "exclusive" or bool(probe.get("success") and not probe["skipped"])
    return bool(target["available"]) and not status.in_use(target) and probed


def follow_a_job(session: Session) -> None:
    """Checks the daemon's verdict while a job runs, fills the memory and exits, and while a second job is killed."""
    daemon = Daemon(session, *FAST_FLAGS, calls=session.new_calls_file())
    stages = session.notes["stages"] = []

    def stage(name: str, expected: Callable[[Document], bool]) -> None:
        began = time.monotonic()
        seen: list[Document | None] = []

        def is_as_expected() -> bool:
            target = status.targets(daemon.status()).get(uuid)
            seen.append(target)
            return target is not None and expected(target)

        met = wait_for(is_as_expected, _STAGE_SECONDS)
        seconds = time.monotonic() - began
        verdicts = list(dict.fromkeys(status.verdict(target) if target else "not listed" for target in seen))
        stages.append({"stage": name, "as_expected": met, "seconds": seconds, "verdicts": verdicts, "gpu": seen[-1]})
        outcome = f"after {seconds:.1f} s" if met else f"NOT AS EXPECTED within {seconds:.0f} s"
        session.lines.append(f"{name:10} {' -> '.join(verdicts)}, {outcome}")

    before = daemon.status()
    session.lines.append(f"{'before':10} {status.verdicts(before)}")
    job, uuid = _start_job(session, daemon.status)
    job.send("measure", "large", math.inf)
    stage("running", _is_in_use_and_not_probed)
    scenes.record(session, "running")
    job.send("fill")
    job.answer()  # This is the answer to `measure`, which `fill` interrupted.
    session.notes["filled"] = job.answer()
    stage("full", _is_full)
    scenes.record(session, "full")
    job.exit()
    stage("exited", _is_free_and_probed)

    job, uuid = _start_job(session, daemon.status)
    stage("restarted", _is_in_use_and_not_probed)
    job.ask("fill")
    stage("refilled", _is_full)
    job.process.kill()
    stage("killed", _is_free_and_probed)

    after = session.notes["status"] = daemon.status()
    daemon.stop()
    scenes.record(session, "vacated")
    if [gpu["xids"] for gpu in after["gpus"]] != [gpu["xids"] for gpu in before["gpus"]]:
        raise Failed("an Xid appeared during the step")
    if missed := [stage["stage"] for stage in stages if not stage["as_expected"]]:
        raise Failed(f"the verdict was not as expected at these stages: {', '.join(missed)}")


def measure_throughput(session: Session) -> None:
    """Compares a job's speed with and without a daemon that has the default settings.

    The order of the rounds cancels out a slow change of speed, such as when the GPU warms up.
    """
    order = ["without", "with"] if session.quick else ["without", "with", "with", "without"] * 2
    seconds = 0.2 if session.quick else _DEFAULT_POLL_INTERVAL
    rounds = session.notes["rounds"] = []
    job, _ = _start_job(session, lambda: vacancy.read_status(session))
    job.ask("measure", "large", seconds / 2)  # This raises the GPU's clocks before the measurements.
    for side in order:
        daemon = Daemon(session) if side == "with" else None
        rounds.append(
            {"daemon": side, **{kernel: job.ask("measure", kernel, seconds) for kernel in ("large", "small")}}
        )
        if daemon:
            daemon.stop()
    job.exit()
    for kernel in ("large", "small"):
        medians = {}
        for side in ("without", "with"):
            measured = [result[kernel] for result in rounds if result["daemon"] == side]
            rates = [result["launches_per_second"] for result in measured]
            medians[side] = statistics.median(rates)
            session.lines.append(
                f"{kernel} kernels {side + ' the daemon':18} {medians[side]:9.1f}/s "
                f"({min(rates):.1f} to {max(rates):.1f}), "
                f"longest wait {1000 * max(result['longest_wait_seconds'] for result in measured):.1f} ms"
            )
        ratio = session.notes[f"{kernel}_ratio"] = medians["with"] / medians["without"]
        session.lines.append(f"{kernel} kernels run at {100 * ratio:.1f} % of their speed when the daemon runs")
