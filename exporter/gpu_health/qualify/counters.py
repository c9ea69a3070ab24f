"""The limits on a card's error counters during a run of `qualify`, and the log that follows its counters and links.

ECC corrects bad cells, and PCIe and NVLink send damaged packets again. So a bad card usually gives right data, and its
fault shows only here.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from gpu_health.model.facts import Poll
from gpu_health.model.reading_keys import ReadingKey
from gpu_health.model.readings import has_stepped_down
from gpu_health.qualify.model import CardPart, CounterFindings, Excess
from gpu_health.verdict import trends
from gpu_health.verdict.hardware_rules import MEMORY_FLAGS


class Limit(NamedTuple):
    part: CardPart
    # The most that the counter may grow in any one minute. So a burn-in neither adds up harmless errors, nor hides a
    # burst in its average. A shorter run is allowed as much as a whole minute.
    per_minute: int
    counts: str


_MINUTE = 60.0
_CORRECTED = 1000  # DCGM sets no limit. Radiation causes single errors, and a bad cell causes one at every read.
_PCIE_REPLAYS = 80  # `dcgmi diag` allows this many in its PCIe test.
_NVLINK_CRC = 100 * 60  # DCGM allows 100 a second. Each CRC error causes a replay, so replays have the same limit.
LIMITS: dict[ReadingKey, Limit] = {
    "gpu_ecc_errors_total:uncorrected": Limit("ecc", 0, "uncorrected ECC errors"),
    "gpu_ecc_sram_errors_total:uncorrected": Limit("ecc", 0, "uncorrected SRAM errors"),
    "gpu_ecc_lifetime_errors_total:uncorrected": Limit("ecc", 0, "uncorrected ECC errors in the card's life"),
    "gpu_ecc_errors_total:corrected": Limit("memory_wear", _CORRECTED, "corrected ECC errors"),
    "gpu_ecc_sram_errors_total:corrected": Limit("memory_wear", _CORRECTED, "corrected SRAM errors"),
    "gpu_ecc_lifetime_errors_total:corrected": Limit(
        "memory_wear", _CORRECTED, "corrected ECC errors in the card's life"
    ),
    "gpu_remapped_rows_total:corrected": Limit("memory_wear", 0, "rows remapped after corrected errors"),
    "gpu_remapped_rows_total:uncorrected": Limit("memory_wear", 0, "rows remapped after uncorrected errors"),
    "gpu_row_remap_exhausted_banks": Limit("memory_wear", 0, "memory banks without a spare row"),
    "gpu_retired_pages_total:corrected": Limit("memory_wear", 0, "pages retired after corrected errors"),
    "gpu_retired_pages_total:uncorrected": Limit("memory_wear", 0, "pages retired after uncorrected errors"),
    "gpu_pcie_replays_total": Limit("pcie", _PCIE_REPLAYS, "PCIe replays"),
    "gpu_nvlink_errors_total:crc_flit": Limit("nvlink", _NVLINK_CRC, "NVLink CRC errors"),
    "gpu_nvlink_errors_total:crc_data": Limit("nvlink", _NVLINK_CRC, "NVLink data CRC errors"),
    "gpu_nvlink_errors_total:replay": Limit("nvlink", _NVLINK_CRC, "NVLink replays"),
    # `dcgmi diag` allows none of these two.
    "gpu_nvlink_errors_total:recovery": Limit("nvlink", 0, "NVLink recoveries"),
    "gpu_nvlink_errors_total:symbol": Limit("nvlink", 0, "NVLink symbol errors"),
}
_LANES: ReadingKey = "gpu_pcie_link_width"
NVLINKS: ReadingKey = "gpu_nvlinks:up"
# These readings may not fall.
_LINKS: dict[ReadingKey, tuple[CardPart, str]] = {
    _LANES: ("pcie", "PCIe lanes"),
    NVLINKS: ("nvlink", "working NVLinks"),
}
# A card that gave one of these readings must still give it after the test.
_NEEDED = dict.fromkeys([*LIMITS, *_LINKS, *(key for _, key, _ in MEMORY_FLAGS)])
_REPLAYS: ReadingKey = "gpu_pcie_replays_total"
_FULL = 2**16 - 1  # a real card's counter of PCIe replays was seen standing at this value


class _Growth:
    """The growth of one counter: in all, and in its worst minute."""

    def __init__(self, value: float, at: float) -> None:
        self.value, self._highest, self._at = value, value, at
        self.total = self.worst_minute = 0.0
        self._steps: deque[tuple[float, float]] = deque()  # the time and size of each step in the last minute

    def note(self, value: float, at: float) -> None:
        # A counter that falls and then is back at its old value was only misread, so its return is not growth.
        step = value - (self._highest if value >= self._highest else self.value)
        if step > 0:
            self.total += step
            # A step that took more than a minute counts as spread evenly over its time.
            self._steps.append((at, step * _MINUTE / max(_MINUTE, at - self._at)))
            while self._steps[0][0] <= at - _MINUTE:
                self._steps.popleft()
            self.worst_minute = max(self.worst_minute, sum(size for _, size in self._steps))
        self.value, self._highest, self._at = value, max(value, self._highest), at


class CounterLog:
    """Follows the error counters and the links of one card, in memory that doesn't grow with the run's length."""

    def __init__(self, before: Poll, lost_links: Mapping[str, float]) -> None:
        """`lost_links` has the lanes and NVLinks that the card had before it lost some in an earlier run."""
        self._erred_before, self._latest = before.erring, before
        self._growth: dict[ReadingKey, _Growth] = {}
        # The links that were lost earlier must be seen again, unless MIG has turned the NVLinks off.
        self._given = {key for key in _LINKS if key in lost_links and not (key == NVLINKS and before.mig)}
        self._unclear: set[ReadingKey] = set()  # the counters whose growth may be more than was seen
        self._most = {key: lost_links.get(key, 0) for key in _LINKS}
        self._fell_to: dict[ReadingKey, float] = {}
        self._last_lanes: float | None = None
        self._read(before)

    @property
    def had_nvlinks(self) -> bool:
        return self._most[NVLINKS] > 0

    def note(self, poll: Poll) -> None:
        if poll.at != self._latest.at:
            self._read(poll)

    def _read(self, poll: Poll) -> None:
        self._latest = poll
        self._given |= _NEEDED.keys() & poll.telemetry.keys()
        for key in LIMITS.keys() & poll.telemetry.keys():
            self._count(key, poll.telemetry[key], poll.at)
        lanes = None if trends.link_is_asleep(poll.telemetry) else poll.telemetry.get(_LANES)
        # A link that is just going to sleep has a lower generation, and may have fewer lanes for one poll.
        if lanes == self._last_lanes or not has_stepped_down(poll.telemetry):
            self._follow(_LANES, lanes)
        self._last_lanes = lanes
        self._follow(NVLINKS, None if poll.mig else poll.telemetry.get(NVLINKS))  # MIG turns the links off

    def _count(self, key: ReadingKey, value: float, at: float) -> None:
        limit, growth = LIMITS[key], self._growth.get(key)
        if not growth:
            self._growth[key] = _Growth(value, at)
            if key in self._erred_before and value > limit.per_minute:  # These errors may be old or new.
                self._unclear.add(key)
            return
        # A counter falls when it wraps, or when it or a part of it is reset. What it then shows may be old or new.
        if limit.per_minute < value < growth.value:
            self._unclear.add(key)
        growth.note(value, at)

    def _follow(self, key: ReadingKey, count: float | None) -> None:
        if count is None:
            return
        if count < self._most[key]:
            self._fell_to[key] = min(count, self._fell_to.get(key, count))
        self._most[key] = max(count, self._most[key])

    def findings(self) -> CounterFindings:
        missing = self._given - self._latest.telemetry.keys()
        unread = {key for key in self._latest.erring if key not in self._given}
        if self._latest.telemetry.get(_REPLAYS) == _FULL:
            unread.add(_REPLAYS)
        return CounterFindings(
            growth={key: int(self._growth[key].total) for key in LIMITS if key in self._growth},
            excesses=tuple(self._excesses()),
            lost_links={key: self._most[key] for key in self._fell_to},
            unknown=tuple(key for key in _NEEDED if key in missing | self._unclear),
            unread=tuple(key for key in _NEEDED if key in unread),
        )

    def _excesses(self) -> Iterator[Excess]:
        for key, (part, per_minute, counts) in LIMITS.items():
            if (growth := self._growth.get(key)) and growth.worst_minute > per_minute:
                limit = f"{per_minute:,} in any minute" if per_minute else "0"
                yield Excess(part, f"The number of {counts} rose by {growth.total:,.0f}, and the limit is {limit}.")
        for key, least in self._fell_to.items():
            part, counts = _LINKS[key]
            yield Excess(part, f"The number of {counts} fell from {self._most[key]:.0f} to {least:.0f}.")
