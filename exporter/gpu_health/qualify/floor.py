"""The floor under a card's speed. It comes from the card's own ratings, so it needs no other card to compare with.

The floor lies far below the ratings, because no healthy card may meet it in any machine or with any setting.
"""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Iterator

from gpu_health.common.text import counted, with_prefix
from gpu_health.model.facts import Gpu, Machine
from gpu_health.model.reading_keys import ReadingKey
from gpu_health.model.readings import Readings, is_loaded
from gpu_health.qualify.model import QualifyTarget
from gpu_health.verdict import trends

FLOOR = 1 / 4  # A card is slow below this share of a rating.
# The clocks' floor while the card is at its default power limit. A T4 or an L4 then runs far below its highest clock.
_FLOOR_AT_POWER_LIMIT = 1 / 5
_FEWEST_POLLS = 3  # One or two polls can mislead, because the clocks need a moment to follow the load.
_WIDEST_REAL_SLOT = 16  # Hypervisors give their virtual ports 32 lanes, whatever the real slot has.
# Each of these events cuts the clocks to a half or less, according to nvml.h. The last one comes with both of the
# others.
_HARDWARE_BRAKES: dict[ReadingKey, str] = {
    "gpu_clock_event_active:power_brake": "The power brake",
    "gpu_clock_event_active:hw_thermal": "The hardware's protection against heat",
    "gpu_clock_event_active:hw_slowdown": "A hardware slowdown",
}
_AT_POWER_LIMIT: ReadingKey = "gpu_clock_event_active:sw_power_cap"
_CLOCKS: dict[str, tuple[ReadingKey, ReadingKey]] = {
    "multiprocessors' clock": ("gpu_clock_hertz:sm", "gpu_clock_max_hertz:sm"),
    "memory clock": ("gpu_clock_hertz:memory", "gpu_clock_max_hertz:memory"),
}


class _Tally:
    """Counts the polls in which one reading was below the floor."""

    def __init__(self) -> None:
        self.polls = self._below = self._below_in_a_row = 0
        self._sentence = ""

    def note(self, shortfall: str) -> None:
        """Takes the sentence that says how the reading was below the floor in one poll, or "" if it was not."""
        self.polls += 1
        self._below += bool(shortfall)
        self._below_in_a_row = self._below_in_a_row + 1 if shortfall else 0
        self._sentence = shortfall or self._sentence

    def shortfall(self, fewest_polls: int = _FEWEST_POLLS) -> str:
        """Returns the sentence if the reading was below the floor in most polls, or fell there and stayed."""
        is_below = 2 * self._below > self.polls >= fewest_polls or self._below_in_a_row >= trends.LASTING
        return self._sentence if is_below else ""


class FloorLog:
    """Compares a card's clocks and PCIe link during a run with the card's ratings."""

    def __init__(self, gpu: Gpu, machine: Machine) -> None:
        self._machine = machine
        self._slot_lanes = gpu.pci.slot_lanes if gpu.pci else None
        self._slot_generation = gpu.pci.slot_generation if gpu.pci else None
        self._last_polls: deque[Readings] = deque(maxlen=_FEWEST_POLLS)
        self._brakes, self._generations = _Tally(), _Tally()
        self._clocks: dict[str, _Tally] = defaultdict(_Tally)
        self._sum_of_shares_by_setting = 0.0
        self._lanes = 0.0

    def note(self, readings: Readings, is_computing: bool) -> None:
        """Takes the readings of one new poll."""
        self._last_polls.append(readings)
        if not trends.link_is_asleep(readings):
            self._lanes = max(self._lanes, readings.get("gpu_pcie_link_width", 0))
        if is_loaded(readings):  # An idle link lowers its generation.
            self._generations.note(_low_generation(readings, self._slot_generation))
        # An idle card lowers its clocks. Each of these three signs of work can be late or missing, so two must agree.
        if is_computing + is_loaded(readings) + (readings.get("gpu_clock_event_active:idle") == 0) < 2:
            return
        self._brakes.note(_brake(readings))
        self._sum_of_shares_by_setting += _share_by_setting(readings)
        if not _may_be_held_by_setting(readings):
            for name, share in _clock_shares(readings).items():
                self._clocks[name].note(_low_clock(name, share, readings))

    @property
    def share_by_setting(self) -> float:
        """Returns the average share of their ratings at which a setting held the clocks, or 1.

        A very short run may have no poll at work, and then its last polls count.
        """
        if self._brakes.polls:
            return self._sum_of_shares_by_setting / self._brakes.polls
        return min(map(_share_by_setting, self._last_polls), default=1)

    def shortfalls(self) -> Iterator[str]:
        """Yields a sentence for each way in which the card was below the floor."""
        if self._machine.vgpu:  # The guest is not shown the card's clocks and link, or shares them with other guests.
            return
        brakes = self._brakes
        if brakes.polls < _FEWEST_POLLS:  # A hardware brake holds an idle card too, so the last polls can serve.
            brakes = _Tally()
            for readings in self._last_polls:
                brakes.note(_brake(readings))
        found = [brakes.shortfall(fewest_polls=1), *(clock.shortfall() for clock in self._clocks.values())]
        if self._link_has_a_rating():
            found += [self._few_lanes(), self._generations.shortfall()]
        yield from filter(None, found)

    def _link_has_a_rating(self) -> bool:
        if self._machine.unified_memory:  # Such a GPU does not reach the host over PCIe.
            return False
        is_virtual = self._machine.guest or self._machine.wsl  # A virtual machine may hide a narrow slot.
        return not is_virtual or 0 < (self._slot_lanes or 0) <= _WIDEST_REAL_SLOT

    def _few_lanes(self) -> str:
        card = self._last_polls[-1] if self._last_polls else {}
        rated = _rated(card.get("gpu_pcie_link_max_width"), self._slot_lanes)
        if 0 < self._lanes < FLOOR * rated:
            return f"The PCIe link has {counted(self._lanes, 'lane')} of the {rated:.0f} that it is rated for."
        return ""


def _brake(readings: Readings) -> str:
    return next((f"{name} held the clocks down." for key, name in _HARDWARE_BRAKES.items() if readings.get(key)), "")


def _low_clock(name: str, share: float, readings: Readings) -> str:
    if share >= (_FLOOR_AT_POWER_LIMIT if readings.get(_AT_POWER_LIMIT) else FLOOR):
        return ""
    advice = "" if readings.get("any_clock_event") else " If someone has locked it, unlock it with nvidia-smi."
    return f"Under load, the {name} ran at {share:.0%} of its rated speed.{advice}"


def _low_generation(readings: Readings, slot_generation: int | None) -> str:
    generation = readings.get("gpu_pcie_link_generation")
    rated = _rated(readings.get("gpu_pcie_link_max_generation"), slot_generation)
    if generation and 2 ** (generation - rated) < FLOOR:  # Each generation is twice as fast as the one before.
        return f"Under load, the PCIe link stayed at generation {generation:.0f}, but it is rated for {rated:.0f}."
    return ""


def _may_be_held_by_setting(readings: Readings) -> bool:
    """Says whether the admin may want the clocks as low as they are.

    The default power limit is not such a setting. A card that reaches that limit at very low clocks is faulty.
    """
    if _AT_POWER_LIMIT not in readings:  # The driver does not say what holds the clocks.
        return True
    limit, default = readings.get("gpu_power_limit_watts"), readings.get("gpu_power_default_limit_watts")
    has_default_limit = limit is not None and default is not None and limit >= default
    is_capped = readings[_AT_POWER_LIMIT] and not has_default_limit
    return bool(is_capped or readings.get("gpu_clock_event_active:application_clocks"))


def _clock_shares(readings: Readings) -> dict[str, float]:
    known = ((name, clock, top) for name, (clock, top) in _CLOCKS.items() if clock in readings and readings.get(top))
    return {name: readings[clock] / readings[top] for name, clock, top in known}


def _share_by_setting(readings: Readings) -> float:
    return min([1, *_clock_shares(readings).values()]) if _may_be_held_by_setting(readings) else 1


def _rated(of_card: float | None, of_slot: int | None) -> float:
    """Returns what both the card and its slot allow, or 0 if the card does not say."""
    return min(of_card, of_slot or of_card) if of_card else 0


def why_below(target: QualifyTarget) -> str:
    """Says how the target is below the floor, or returns "" if it is not."""
    links = (found.message for found in target.degraded_links)
    return " ".join([*target.readings.shortfalls, *links, *_memory_shortfall(target)])


def _memory_shortfall(target: QualifyTarget) -> Iterator[str]:
    """Yields a sentence if the measured speed of the memory is far below what its bus carries."""
    memory = target.measured.memory
    if not (memory and target.has_whole_bus and target.has_card_to_itself) or memory.capped:
        return
    rate = max(memory.rate, memory.copy_rate)
    if rate < FLOOR * memory.rated * target.readings.share_by_setting:
        rated = with_prefix(memory.rated, "B/s")
        yield f"The memory reached {rate / memory.rated:.0%} of the {rated} that its bus is rated for."
