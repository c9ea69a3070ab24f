"""The floor under a card's speed. It comes from the card's own ratings, so it needs no other card to compare with.

The floor lies far below the ratings, because no healthy card may meet it in any machine or with any setting.
"""

from __future__ import annotations

import statistics
from collections import deque
from collections.abc import Iterator

from gpu_health.common.text import counted, with_prefix
from gpu_health.model.facts import Gpu, Machine
from gpu_health.model.reading_keys import ReadingKey
from gpu_health.model.readings import Readings, is_loaded
from gpu_health.qualify.model import QualifyTarget
from gpu_health.verdict import trends

FLOOR = 1 / 4  # A card is slow below this share of a rating.
_FEWEST_POLLS = 3  # One or two polls can mislead, because the clocks need a moment to follow the load.
_KEPT = 2400  # how many polls are kept: about the last twenty minutes of work
# Each of these events cuts the clocks to a half or less, according to nvml.h. The last one comes with both of the
# others.
_HARDWARE_BRAKES: dict[ReadingKey, str] = {
    "gpu_clock_event_active:power_brake": "The power brake",
    "gpu_clock_event_active:hw_thermal": "The hardware's protection against heat",
    "gpu_clock_event_active:hw_slowdown": "A hardware slowdown",
}
# With one of these events, the clocks are as low as the power limit or the admin wants them.
_SETTINGS: tuple[ReadingKey, ...] = ("gpu_clock_event_active:sw_power_cap", "gpu_clock_event_active:application_clocks")
_CLOCKS: dict[str, tuple[ReadingKey, ReadingKey]] = {
    "multiprocessors' clock": ("gpu_clock_hertz:sm", "gpu_clock_max_hertz:sm"),
    "memory clock": ("gpu_clock_hertz:memory", "gpu_clock_max_hertz:memory"),
}


class FloorLog:
    """Compares a card's clocks and PCIe link during a run with the card's ratings."""

    def __init__(self, gpu: Gpu, machine: Machine) -> None:
        self._pci, self._machine = gpu.pci, machine
        self._last_polls: deque[Readings] = deque(maxlen=_FEWEST_POLLS)
        # For each poll at work, the hardware brake that was on, or "".
        self._brakes: deque[str] = deque(maxlen=_KEPT)
        self._clock_shares: dict[str, deque[float]] = {name: deque(maxlen=_KEPT) for name in _CLOCKS}
        self._share_by_setting = 1.0
        self._lanes = 0.0
        self._generations: list[float] = []  # the highest few under load

    def note(self, readings: Readings, is_computing: bool) -> None:
        """Takes the readings of one new poll."""
        self._last_polls.append(readings)
        if not trends.link_is_asleep(readings):
            self._lanes = max(self._lanes, readings.get("gpu_pcie_link_width", 0))
        # An idle link lowers its generation.
        if is_loaded(readings) and (generation := readings.get("gpu_pcie_link_generation")):
            self._generations = sorted([*self._generations, generation])[-_FEWEST_POLLS:]
        # An idle card lowers its clocks. Each of these three signs of work can be late or missing, so two must agree.
        if is_computing + is_loaded(readings) + (readings.get("gpu_clock_event_active:idle") == 0) < 2:
            return
        self._brakes.append(_brake(readings))
        self._share_by_setting = min(self._share_by_setting, _share_by_setting(readings))
        if not any(map(readings.get, _SETTINGS)):
            for name, share in _clock_shares(readings).items():
                self._clock_shares[name].append(share)

    @property
    def share_by_setting(self) -> float:
        """Returns the lowest share of its rating at which a setting held a clock, or 1.

        A very short run may have no poll at work, and then its last polls count.
        """
        return self._share_by_setting if self._brakes else min(map(_share_by_setting, self._last_polls), default=1)

    def shortfalls(self) -> Iterator[str]:
        """Yields a sentence for each way in which the card was below the floor."""
        if self._machine.vgpu:  # The guest is not shown the card's clocks and link, or shares them with other guests.
            return
        # A hardware brake holds an idle card too, so a very short run can use its last polls.
        brakes = self._brakes if len(self._brakes) >= _FEWEST_POLLS else list(map(_brake, self._last_polls))
        if 2 * len(held := list(filter(None, brakes))) > len(brakes):
            yield f"{statistics.mode(held)} held the clocks down for most of the test."
        for name, shares in self._clock_shares.items():
            if len(shares) >= _FEWEST_POLLS and (share := statistics.median_high(shares)) < FLOOR:
                yield f"Under load, the {name} ran at {share:.0%} of its rated speed."
        yield from self._link_shortfalls()

    def _link_shortfalls(self) -> Iterator[str]:
        slot_lanes, slot_generation = (self._pci.slot_lanes, self._pci.slot_generation) if self._pci else (None, None)
        # A GPU with unified memory does not reach the host over PCIe. A virtual machine may hide a narrow slot.
        if self._machine.unified_memory or ((self._machine.guest or self._machine.wsl) and not slot_lanes):
            return
        card = self._last_polls[-1] if self._last_polls else {}
        lanes = _rated(card.get("gpu_pcie_link_max_width"), slot_lanes)
        if 0 < self._lanes < FLOOR * lanes:
            yield f"The PCIe link has {counted(self._lanes, 'lane')} of the {lanes:.0f} that it is rated for."
        rated = _rated(card.get("gpu_pcie_link_max_generation"), slot_generation)
        # Each generation is twice as fast as the one before.
        if len(self._generations) >= _FEWEST_POLLS and 2 ** ((best := self._generations[-1]) - rated) < FLOOR:
            yield f"Under load, the PCIe link stayed at generation {best:.0f}, but it is rated for {rated:.0f}."


def _clock_shares(readings: Readings) -> dict[str, float]:
    known = ((name, clock, top) for name, (clock, top) in _CLOCKS.items() if clock in readings and readings.get(top))
    return {name: readings[clock] / readings[top] for name, clock, top in known}


def _share_by_setting(readings: Readings) -> float:
    return min([1, *_clock_shares(readings).values()]) if any(map(readings.get, _SETTINGS)) else 1


def _brake(readings: Readings) -> str:
    return next((name for key, name in _HARDWARE_BRAKES.items() if readings.get(key)), "")


def _rated(of_card: float | None, of_slot: int | None) -> float:
    """Returns what both the card and its slot allow, or 0 if the card does not say."""
    return min(of_card, of_slot or of_card) if of_card else 0


def why_below(target: QualifyTarget) -> str:
    """Says how the target is below the floor, or returns "" if it is not."""
    return " ".join([*target.readings.shortfalls, *_memory_shortfall(target)])


def _memory_shortfall(target: QualifyTarget) -> Iterator[str]:
    """Yields a sentence if the measured speed of the memory is far below what its bus carries."""
    memory = target.measured.memory
    if not (memory and target.has_whole_bus and target.has_card_to_itself) or memory.capped:
        return
    rate = max(memory.rate, memory.copy_rate)
    if rate < FLOOR * memory.rated * target.readings.share_by_setting:
        rated = with_prefix(memory.rated, "B/s")
        yield f"The memory reached {rate / memory.rated:.0%} of the {rated} that its bus is rated for."
