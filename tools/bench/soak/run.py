"""The soak's course. Each step begins a fault, upsets the exporter while it holds, and mends it."""

import contextlib
import itertools
import random
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from tools.bench.soak import history
from tools.bench.soak.faults import FAULTS, Fault
from tools.bench.soak.footprint import Footprint, check_flat
from tools.bench.soak.page import Seen, Violation
from tools.bench.soak.stage import Stage
from tools.bench.soak.upsets import UPSETS, Upset

# A restart would hide a leak, so past this share of the run nothing is thrown that ends the process.
SPARED_FROM = {"daemon": 0.4, "worker": 0.75, "": float("inf")}

Card = TypeVar("Card", Fault, Upset)
Progress = Callable[[int, float], float]  # from steps and seconds so far, the share of the run that is done


@dataclass
class Outcome:
    steps: int = 0
    seconds: float = 0
    thrown: Counter[str] = field(default_factory=Counter)
    scrapes: int = 0
    slowest_scrape: float = 0
    xids: int = 0
    contexts: int = 0
    delays: list[tuple[float, str]] = field(default_factory=list)  # until the page was right, and after what
    lives: dict[tuple[str, int], list[Footprint]] = field(default_factory=dict)  # by role and pid
    violations: list[str] = field(default_factory=list)


def _dealt(cards: Sequence[Card], seed: str) -> Iterator[Card]:
    """Every card once before any comes again."""
    shuffler = random.Random(seed)
    while True:
        yield from shuffler.sample(cards, len(cards))


def _draw(deck: Iterator[Card], done: float) -> Card:
    return next(card for card in deck if done < SPARED_FROM[card.ends])


def _step(stage: Stage, fault: Fault, upset: Upset, slot: int, outcome: Outcome) -> None:
    truth = stage.truth
    addresses = stage.addresses if fault.node_wide else [stage.addresses[slot]]
    truth.touched = set(addresses)
    stage.xids_in_log_only = fault.node_wide

    def throw_upset() -> None:
        outcome.thrown[upset.throw(stage) or upset.name] += 1
        outcome.delays.append((stage.wait_for_truth(), f"{upset.name}, while {fault.name}"))

    if fault.passes:
        throw_upset()
    fault.begin(stage, slot)
    if fault.bans_contexts:
        stage.ban(slot, fault.on_instance, fault.name)
    outcome.thrown[fault.name] += 1
    if fault.of_hardware:
        truth.hardware_faults[addresses[0]] += 1
        truth.xid_faults[addresses[0]] += fault.of_hardware == "xid_fault"
    for address in addresses:
        if fault.seen:
            truth.gpus[address] = fault.seen
        else:
            del truth.gpus[address]
    outcome.delays.append((stage.wait_for_truth(), fault.name))
    if not fault.passes:
        throw_upset()

    stage.lift_bans()
    stage.node.repair(slot)
    fault.end(stage, slot)
    truth.gpus = dict.fromkeys(stage.addresses, Seen())
    outcome.delays.append((stage.wait_for_truth(), f"the end of: {fault.name}"))
    history.check(stage)


def _weigh(stage: Stage, outcome: Outcome) -> None:
    for role, pid in (("daemon", stage.daemon.pid), ("worker", stage.child("worker"))):
        if pid and (footprint := Footprint.of(pid)).heap_mib:
            outcome.lives.setdefault((role, pid), []).append(footprint)


def soak(
    folder: Path, seed: int, gpus: int, patience: float, progress: Progress, say: Callable[[str], None]
) -> Outcome:
    """Stops at the first violation, so that the folder shows how it came about."""
    outcome, began, doing = Outcome(), time.monotonic(), "the start"
    faults, upsets = _dealt(FAULTS, f"faults {seed}"), _dealt(UPSETS, f"upsets {seed}")

    @contextlib.contextmanager
    def noting_violations() -> Iterator[None]:
        try:
            yield
        except Violation as violation:
            outcome.violations.append(f"{doing}: {violation}")

    with contextlib.closing(Stage(folder, gpus, patience)) as stage, noting_violations():
        stage.wait_for_truth()
        _weigh(stage, outcome)
        for step in itertools.count(1):
            if (done := progress(outcome.steps, time.monotonic() - began)) >= 1:
                break
            stage.random.seed(f"step {step} of {seed}")  # so that timing can't change a later step
            fault, upset, slot = _draw(faults, done), _draw(upsets, done), stage.random.randrange(gpus)
            say(doing := f"step {step} (GPU {slot}: {fault.name}; {upset.name})")
            _step(stage, fault, upset, slot, outcome)
            _weigh(stage, outcome)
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
