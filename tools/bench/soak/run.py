"""The soak's main loop. Each step causes a fault, upsets the exporter during the fault, and repairs the fault."""

import contextlib
import itertools
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from tools.bench.soak import history
from tools.bench.soak.faults import FAULTS, Fault
from tools.bench.soak.footprint import Footprint, check_flat
from tools.bench.soak.order import Progress, shuffled_forever
from tools.bench.soak.page import Seen, Violation
from tools.bench.soak.stage import Stage
from tools.bench.soak.upsets import UPSETS, Upset

# A restart would hide a leak. After this share of the run, no fault or upset is chosen that kills the process.
SPARED_FROM = {"daemon": 0.4, "worker": 0.75, "": float("inf")}

Item = TypeVar("Item", Fault, Upset)


@dataclass
class Outcome:
    """The counts, timings and violations of one run."""

    steps: int = 0
    seconds: float = 0
    caused: Counter[str] = field(default_factory=Counter)
    scrapes: int = 0
    slowest_scrape: float = 0
    xids: int = 0
    contexts: int = 0
    # the seconds until the metrics were correct, and the event that came before
    delays: list[tuple[float, str]] = field(default_factory=list)
    # each process's samples, keyed by role and pid
    lives: dict[tuple[str, int], list[Footprint]] = field(default_factory=dict)
    violations: list[str] = field(default_factory=list)


def _next_allowed(items: Iterator[Item], done: float) -> Item:
    return next(item for item in items if done < SPARED_FROM[item.kills])


def _step(stage: Stage, fault: Fault, upset: Upset, slot: int, outcome: Outcome) -> None:
    truth = stage.truth
    addresses = stage.addresses if fault.node_wide else [stage.addresses[slot]]
    truth.touched = set(addresses)
    stage.xids_in_log_only = fault.node_wide

    def cause_upset() -> None:
        outcome.caused[upset.cause(stage) or upset.name] += 1
        outcome.delays.append((stage.wait_for_truth(), f"{upset.name}, while {fault.name}"))

    if fault.ends_by_itself:
        cause_upset()
    fault.begin(stage, slot)
    if fault.bans_contexts:
        stage.ban(slot, fault.on_instance, fault.name)
    outcome.caused[fault.name] += 1
    if fault.hardware_reason:
        truth.hardware_faults[addresses[0]] += 1
        truth.xid_faults[addresses[0]] += fault.hardware_reason == "xid_fault"
    for address in addresses:
        if fault.seen:
            truth.gpus[address] = fault.seen
        else:
            del truth.gpus[address]
    outcome.delays.append((stage.wait_for_truth(), fault.name))
    if not fault.ends_by_itself:
        cause_upset()

    stage.lift_bans()
    stage.node.repair(slot)
    fault.end(stage, slot)
    truth.gpus = dict.fromkeys(stage.addresses, Seen())
    outcome.delays.append((stage.wait_for_truth(), f"the end of: {fault.name}"))
    history.check(stage)


def _sample_footprints(stage: Stage, outcome: Outcome) -> None:
    for role, pid in (("daemon", stage.daemon.pid), ("worker", stage.child("worker"))):
        if pid and (footprint := Footprint.of(pid)).heap_mib:
            outcome.lives.setdefault((role, pid), []).append(footprint)


def soak(
    folder: Path, seed: int, gpus: int, patience: float, progress: Progress, say: Callable[[str], None]
) -> Outcome:
    """Runs the soak. It stops at the first violation, so that the files in the folder show the cause."""
    outcome, began, doing = Outcome(), time.monotonic(), "the start"
    faults, upsets = shuffled_forever(FAULTS, f"faults {seed}"), shuffled_forever(UPSETS, f"upsets {seed}")

    @contextlib.contextmanager
    def noting_violations() -> Iterator[None]:
        try:
            yield
        except Violation as violation:
            outcome.violations.append(f"{doing}: {violation}")

    with contextlib.closing(Stage(folder, gpus, patience)) as stage, noting_violations():
        stage.wait_for_truth()
        _sample_footprints(stage, outcome)
        for step in itertools.count(1):
            if (done := progress(outcome.steps, time.monotonic() - began)) >= 1:
                break
            # Each step has its own seed, so that timing can't change a later step.
            stage.random.seed(f"step {step} of {seed}")
            fault, upset, slot = _next_allowed(faults, done), _next_allowed(upsets, done), stage.random.randrange(gpus)
            say(doing := f"step {step} (GPU {slot}: {fault.name}; {upset.name})")
            _step(stage, fault, upset, slot, outcome)
            _sample_footprints(stage, outcome)
            outcome.steps = step
        doing = "the end"
        stage.stop()

    doing = "over the run"
    with noting_violations():
        outcome.contexts = stage.truth.check_contexts(stage.node)
    for (role, _), life in outcome.lives.items():
        with noting_violations():
            check_flat(role, life)
    if "Traceback" in stage.log.read_text(errors="replace"):
        outcome.violations.append(f"{doing}: the daemon logged a traceback")
    outcome.seconds, outcome.xids = time.monotonic() - began, stage.truth.xids.total()
    outcome.scrapes, outcome.slowest_scrape = stage.scrapes, stage.slowest_scrape
    return outcome
