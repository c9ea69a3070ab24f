"""Which GPUs the node has, from NVML, the PCI bus and this boot's memory.

What the sources hold at one moment.

Finds the PCI address of an index that NVML refuses to describe.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from typing import NamedTuple

from gpu_health.model.facts import (
    MAX_GPUS,
    Access,
    Driver,
    Identity,
    KernelRecord,
    Machine,
    Pause,
    PciDevice,
    SourceStatus,
    Trouble,
)
from gpu_health.model.qualification import QualifyRun
from gpu_health.monitor.gpu_state import GpuState
from gpu_health.monitor.state_format import SavedGpu
from gpu_health.sources.pci import Bus
from gpu_health.verdict import driver, startup_causes


class SourceData(NamedTuple):
    driver: Driver = Driver()
    identities: Mapping[int, Identity] = {}  # by NVML's index
    troubles: Mapping[int, Trouble] = {}
    bus: Bus | None = None  # None if it can't be read, or is none of our business
    pauses: tuple[Pause, ...] = ()
    sources: Mapping[str, SourceStatus] = {}
    sees_host_processes: bool = False
    excluded_gpus: int = 0
    hidden_instances: Mapping[str, int | None] = {}  # by address
    access: Access = Access()
    awake_since: float = 0
    machine: Machine = Machine()
    qualifying: Mapping[str, Mapping[str, QualifyRun]] = {}  # by the card's UUID, then by target


def bus_order(address: str) -> tuple[int, str]:
    return len(address), address  # a longer domain is a larger one


def match_indices(
    count: int, named: Mapping[int, str], addresses: Collection[str], remembered: Mapping[int, str]
) -> dict[int, str]:
    """Addresses for the indices below `count` that are not in `named`. NVML numbers GPUs in bus order."""
    matched: dict[int, str] = {}
    spare = sorted(set(addresses) - set(named.values()), key=bus_order)
    start, low = 0, ""
    for end in [*sorted(named), count]:  # each run of unnamed indices lies between two named ones
        high = named.get(end)
        run = range(start, end)
        between = [
            each
            for each in spare
            if bus_order(low) < bus_order(each) and (high is None or bus_order(each) < bus_order(high))
        ]
        if len(between) > len(run) and all(remembered.get(index) in between for index in run):
            between = [remembered[index] for index in run]
        for index, address in zip(run, between, strict=False):
            if address in spare:
                matched[index] = address
                spare.remove(address)
        start, low = end + 1, high or low
    unmatched = [index for index in range(count) if index not in named and index not in matched]
    return matched | dict(zip(unmatched, spare, strict=False))


_UNLISTED = Trouble("unlisted")
# When NVML's list grows or shrinks, its count and the GPUs' new indices reach us one by one, and meanwhile a healthy
# GPU can seem to be left out.
_RENUMBERING_TAKES = 2.0


class Inventory:
    def __init__(self, saved: Iterable[SavedGpu], expected: int | None, only_listed: bool) -> None:
        """With `only_listed`, as inside a job, a GPU that NVML doesn't show is someone else's."""
        # The first release kept no time of numbering.
        dated = (
            replace(gpu, numbered_at=0)
            if gpu.identity.uuid and gpu.numbered_at is None and gpu.identity.index is not None
            else gpu
            for gpu in saved
        )
        self.known = {gpu.identity.address: GpuState(gpu) for gpu in dated if gpu.identity.address}
        self.indices: dict[str, int] = {}  # as NVML numbers them now, which their labels may not
        self.ours: list[tuple[GpuState, Trouble | None]] = []  # in bus order, with what keeps NVML from answering
        self.on_bus = 0  # how many of the bus's GPUs the driver should have
        self._expected, self._only_listed = expected, only_listed
        self._left_out_since: dict[str, float] = {}
        self._without_index_since: dict[str, float] = {}
        self.awaiting_index: set[str] = set()  # these GPUs' polls don't count yet, so that none is ready with no label
        self.look_again_at = math.inf
        self._ever_listed: set[str] = set()  # by this process's NVML

    def add(self, address: str) -> None:
        if address not in self.known and len(self.known) < 2 * MAX_GPUS:
            self.known[address] = GpuState(SavedGpu(Identity(address)))

    def identify(self, identity: Identity) -> bool:
        """Returns whether the slot held another card, whose past is not this one's."""
        known = self.known.get(identity.address)
        replaced = bool(known and identity.uuid and known.identity.uuid not in ("", identity.uuid))
        if replaced or not known:
            known = self.known[identity.address] = GpuState(SavedGpu(Identity(identity.address)))
        known.learn(identity)
        return replaced

    def resolve(self, address: str) -> str:
        """An Xid's address has no function number."""
        if address in self.known or not address:
            return address
        return next((known for known in self.known if known[:-1] == address[:-1]), address)

    def survey(self, seen: SourceData, notes: Collection[KernelRecord], driver_loaded_at: float, now: float) -> None:
        bus = seen.bus.gpus if seen.bus else {}
        for address in bus:
            self.add(address)
        not_ours = {*(seen.bus.passed_through if seen.bus else ()), *self._declined(seen, bus, notes)}
        candidates = {address: gpu for address, gpu in self.known.items() if address not in not_ours}
        self.on_bus = len(bus.keys() - not_ours)
        count = seen.driver.count or 0
        by_index, complete = _addresses(seen, candidates, bus)
        self.indices = {address: index for index, address in by_index.items()}
        self._ever_listed.update(self.indices)
        all_have_answered = self._number(seen, complete, driver_loaded_at, now)

        was_listed = {
            address for address, gpu in candidates.items() if gpu.identity.uuid or address in self._ever_listed
        }
        if self._only_listed:  # until NVML has counted, a dead driver may still be shown against what is remembered
            expected = self._ever_listed if seen.driver.count is not None or not seen.driver.trouble else was_listed
        elif self._expected and count >= self._expected:  # until all have answered, NVML's GPUs can only be guessed
            guesses = (set(candidates), was_listed)
            expected = set() if complete else next((guess for guess in guesses if len(guess) <= count), set())
        elif self._expected and len(was_listed) >= self._expected:  # a container that was given some, and lost one
            expected = was_listed
        else:
            expected = set(candidates)
        self.ours = []
        for address, gpu in sorted(candidates.items(), key=lambda item: bus_order(item[0])):
            if address in self.indices:
                self.ours.append((gpu, _trouble_at(self.indices[address], seen)))
            elif address in expected or (not complete and address in self._ever_listed):
                self.ours.append((gpu, _UNLISTED if complete else None))
        self._allow_for_renumbering(seen, now)
        self._wait_for_indices(all_have_answered, now)
        # Until every index has been heard from, one that NVML refuses may yet turn out to be a GPU that we know.
        may_be_known = not complete and any(gpu.identity.address not in self.indices for gpu, _ in self.ours)
        for index in range(count):
            if index not in by_index and index in seen.troubles and not may_be_known:  # no bus to look it up on
                self.ours.append((GpuState(SavedGpu(Identity(index=self._unused(index)))), seen.troubles[index]))
        if len(self.ours) == 1 and (trouble := seen.driver.trouble) and trouble.code in driver.GRAVE:
            self.ours = [(self.ours[0][0], trouble)]  # the error speaks of one GPU, and there is only this one

    def _allow_for_renumbering(self, seen: SourceData, now: float) -> None:
        """A GPU that has just answered, and is still on the bus, is not called unlisted at once."""
        self._left_out_since = {
            gpu.identity.address: self._left_out_since.get(gpu.identity.address, now)
            for gpu, trouble in self.ours
            if trouble is _UNLISTED and gpu.poll and (not seen.bus or gpu.identity.address in seen.bus.gpus)
        }
        ends = {address: since + _RENUMBERING_TAKES for address, since in self._left_out_since.items()}
        self.ours = [(gpu, None if now < ends.get(gpu.identity.address, 0) else trouble) for gpu, trouble in self.ours]
        self.look_again_at = min((end for end in ends.values() if now < end), default=math.inf)

    def _wait_for_indices(self, all_have_answered: bool, now: float) -> None:
        """A GPU at another GPU's index is a sign of a driver reload, whose line in the kernel log may reach us late."""
        without = {address for address in self.indices if self.known[address].identity.index is None}
        self._without_index_since = {
            address: self._without_index_since.get(address, now) for address in without if all_have_answered
        }
        ends = {address: since + _RENUMBERING_TAKES for address, since in self._without_index_since.items()}
        self.awaiting_index = {address for address in without if now < ends.get(address, math.inf)}
        self.look_again_at = min([self.look_again_at, *(end for end in ends.values() if now < end)])

    def _declined(self, seen: SourceData, bus: Mapping[str, PciDevice], notes: Collection[KernelRecord]) -> set[str]:
        never_listed = [
            card for address, card in bus.items() if address in self.known and not self.known[address].identity.uuid
        ]
        if not never_listed or len(bus) <= (seen.driver.count or 0):
            return set()
        working = [card for card in bus.values() if card not in never_listed]
        return startup_causes.declined(never_listed, working, notes, seen.excluded_gpus)

    def _unused(self, index: int) -> int:
        """For a GPU that has no other name."""
        taken = {gpu.identity.index for gpu, _ in self.ours}
        return next(free for free in itertools.count(index) if free not in taken)

    def _number(self, seen: SourceData, complete: bool, driver_loaded_at: float, now: float) -> bool:
        """An index stays until the driver is reloaded, and no two GPUs ever share one.

        GPUs trade indices only once all of them have answered the new driver. Returns whether they have.
        """

        def is_settled(gpu: GpuState) -> bool:
            return gpu.numbered_at is not None and gpu.numbered_at >= driver_loaded_at

        answers = {
            address: index
            for address, index in self.indices.items()
            if index in seen.troubles or not (poll := self.known[address].poll) or poll.at >= driver_loaded_at
        }
        all_have_answered = complete and len(answers) == len(self.indices)
        for address, index in answers.items():
            gpu = self.known[address]
            if is_settled(gpu):
                continue
            holder = next((other for other in self.known.values() if other.identity.index == index), gpu)
            if holder is not gpu:
                if is_settled(holder) or not (gpu.identity.uuid and all_have_answered):
                    continue
                holder.number(None, None)
            gpu.number(index, now if gpu.identity.uuid else None)
        return all_have_answered


def _trouble_at(index: int, seen: SourceData) -> Trouble | None:
    trouble = seen.troubles.get(index)
    has_shrunk = trouble and trouble.code == driver.INVALID_ARGUMENT and "HandleByIndex" in trouble.call
    return _UNLISTED if has_shrunk else trouble


def _addresses(
    seen: SourceData, gpus: Mapping[str, GpuState], bus: Mapping[str, PciDevice]
) -> tuple[dict[int, str], bool]:
    """The address of each index, and whether every index has been heard from."""
    count = seen.driver.count or 0
    claims: dict[str, int] = {}
    # After a renumbering, two indices may claim one address. The one that answers is right.
    for index in sorted(range(count), key=lambda index: index not in seen.troubles):
        if identity := seen.identities.get(index):
            claims[identity.address] = index
    named = {index: address for address, index in claims.items()}
    if len(named) == count:
        return named, seen.driver.count is not None
    if any(index not in named and index not in seen.troubles for index in range(count)):
        return named, False
    spare = [address for address in gpus if address not in claims]
    if len(present := [address for address in spare if address in bus]) >= count - len(named):
        spare = present
    remembered = {gpu.identity.index: address for address, gpu in gpus.items() if gpu.identity.index is not None}
    return named | match_indices(count, named, spare, remembered), True
