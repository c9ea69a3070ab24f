"""Works out which GPUs the node has and which index each has, from NVML, the PCI bus and the saved state."""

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

_UNLISTED = Trouble("unlisted")
# When NVML's list grows or shrinks, the new count and the new indices arrive one by one. For this many seconds, a
# healthy GPU can seem to be missing from the list.
_RENUMBERING_TAKES = 2.0


class SourceData(NamedTuple):
    """What all the sources report at one moment."""

    driver: Driver = Driver()
    identities: Mapping[int, Identity] = {}  # by NVML's index
    troubles: Mapping[int, Trouble] = {}
    bus: Bus | None = None  # None if the PCI bus can't be read, or if this process sees only a job's GPUs
    pauses: tuple[Pause, ...] = ()
    sources: Mapping[str, SourceStatus] = {}
    sees_host_processes: bool = False
    excluded_gpus: int = 0
    hidden_instances: Mapping[str, int | None] = {}  # how many MIG instances NVML does not show, by PCI address
    access: Access = Access()
    awake_since: float = 0
    machine: Machine = Machine()
    qualifying: Mapping[str, Mapping[str, QualifyRun]] = {}  # by the card's UUID, then by target


def bus_order(address: str) -> tuple[int, str]:
    """Returns a key that sorts PCI addresses in bus order."""
    return len(address), address  # a domain with more digits is a larger number


def match_indices(
    count: int, named: Mapping[int, str], addresses: Collection[str], remembered: Mapping[int, str]
) -> dict[int, str]:
    """Finds the PCI addresses of the indices for which NVML gives an error and no address.

    These are the indices below `count` that are not in `named`. They can be matched to `addresses` because NVML numbers
    GPUs in bus order. Where several addresses fit, the `remembered` address of the index is preferred.
    """
    matched: dict[int, str] = {}
    spare = sorted(set(addresses) - set(named.values()), key=bus_order)
    start, low = 0, ""
    # Each run of unnamed indices lies between two named indices.
    for end in [*sorted(named), count]:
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


class Inventory:
    """The GPUs that are known in this boot, and which of them this process should report."""

    def __init__(self, saved: Iterable[SavedGpu], expected: int | None, only_listed: bool) -> None:
        """With `only_listed`, as inside a job, a GPU that NVML does not list belongs to another job and is not lost."""
        # The first release did not store when a GPU got its index.
        dated = (
            replace(gpu, numbered_at=0)
            if gpu.identity.uuid and gpu.numbered_at is None and gpu.identity.index is not None
            else gpu
            for gpu in saved
        )
        self.known = {gpu.identity.address: GpuState(gpu) for gpu in dated if gpu.identity.address}
        # NVML's current index of each address. It may differ from the index in the GPU's labels.
        self.indices: dict[str, int] = {}
        # The GPUs to report, in bus order. Each comes with the reason why NVML has no answer for it, or None.
        self.to_report: list[tuple[GpuState, Trouble | None]] = []
        self.on_bus = 0  # how many GPUs on the bus the driver is expected to list
        self._expected, self._only_listed = expected, only_listed
        self._left_out_since: dict[str, float] = {}
        self._without_index_since: dict[str, float] = {}
        # The polls of these GPUs are hidden for now, so that no GPU is shown as ready without an index label.
        self.awaiting_index: set[str] = set()
        self.next_change_at = math.inf
        self._ever_listed: set[str] = set()  # the addresses that NVML has listed since this process started

    def add(self, address: str) -> None:
        if address not in self.known and len(self.known) < 2 * MAX_GPUS:
            self.known[address] = GpuState(SavedGpu(Identity(address)))

    def identify(self, identity: Identity) -> bool:
        """Records the card that NVML found. Returns whether the slot held another card, whose state is dropped."""
        known = self.known.get(identity.address)
        replaced = bool(known and identity.uuid and known.identity.uuid not in ("", identity.uuid))
        if replaced or not known:
            known = self.known[identity.address] = GpuState(SavedGpu(Identity(identity.address)))
        known.update_identity(identity)
        return replaced

    def full_address(self, address: str) -> str:
        """Returns the full PCI address of a known GPU, given an Xid's address, which has no function number."""
        if address in self.known or not address:
            return address
        return next((known for known in self.known if known[:-1] == address[:-1]), address)

    def update(self, seen: SourceData, notes: Collection[KernelRecord], driver_loaded_at: float, now: float) -> None:
        """Decides which GPUs to report, and updates their indices, from what the sources report now."""
        bus = seen.bus.gpus if seen.bus else {}
        for address in bus:
            self.add(address)
        excluded = {*(seen.bus.passed_through if seen.bus else ()), *self._declined_by_driver(seen, bus, notes)}
        candidates = {address: gpu for address, gpu in self.known.items() if address not in excluded}
        self.on_bus = len(bus.keys() - excluded)
        count = seen.driver.count or 0
        by_index, complete = _addresses(seen, candidates, bus)
        self.indices = {address: index for index, address in by_index.items()}
        self._ever_listed.update(self.indices)
        all_have_answered = self._assign_indices(seen, complete, driver_loaded_at, now)

        was_listed = {
            address for address, gpu in candidates.items() if gpu.identity.uuid or address in self._ever_listed
        }
        # If the driver fails before NVML has counted the GPUs, the GPUs remembered from earlier are still reported.
        if self._only_listed:
            expected = self._ever_listed if seen.driver.count is not None or not seen.driver.trouble else was_listed
        elif self._expected and count >= self._expected:
            # Until every GPU has answered, it can only be guessed which GPUs NVML lists.
            guesses = (set(candidates), was_listed)
            expected = set() if complete else next((guess for guess in guesses if len(guess) <= count), set())
        elif self._expected and len(was_listed) >= self._expected:
            # This is a container that was given only some GPUs, and has lost one of them.
            expected = was_listed
        else:
            expected = set(candidates)
        self.to_report = []
        for address, gpu in sorted(candidates.items(), key=lambda item: bus_order(item[0])):
            if address in self.indices:
                self.to_report.append((gpu, _trouble_at(self.indices[address], seen)))
            elif address in expected or (not complete and address in self._ever_listed):
                self.to_report.append((gpu, _UNLISTED if complete else None))
        self._allow_for_renumbering(seen, now)
        self._wait_for_indices(all_have_answered, now)
        # Until every index has answered, a failing index may still turn out to be a GPU that is already reported. Such
        # an index is not added yet, or the GPU would be reported twice.
        may_be_known = not complete and any(gpu.identity.address not in self.indices for gpu, _ in self.to_report)
        for index in range(count):
            # The index has no address, because there is no PCI bus to find the address on.
            if index not in by_index and index in seen.troubles and not may_be_known:
                self.to_report.append(
                    (GpuState(SavedGpu(Identity(index=self._unused_index(index)))), seen.troubles[index])
                )
        if len(self.to_report) == 1 and (trouble := seen.driver.trouble) and trouble.code in driver.GRAVE:
            # The driver's error is about a single GPU, and the node has only this GPU.
            self.to_report = [(self.to_report[0][0], trouble)]

    def _allow_for_renumbering(self, seen: SourceData, now: float) -> None:
        """Waits briefly before a GPU is called unlisted, if the GPU has answered a poll and is still on the bus."""
        self._left_out_since = {
            gpu.identity.address: self._left_out_since.get(gpu.identity.address, now)
            for gpu, trouble in self.to_report
            if trouble is _UNLISTED and gpu.poll and (not seen.bus or gpu.identity.address in seen.bus.gpus)
        }
        ends = {address: since + _RENUMBERING_TAKES for address, since in self._left_out_since.items()}
        self.to_report = [
            (gpu, None if now < ends.get(gpu.identity.address, 0) else trouble) for gpu, trouble in self.to_report
        ]
        self.next_change_at = min((end for end in ends.values() if now < end), default=math.inf)

    def _wait_for_indices(self, all_have_answered: bool, now: float) -> None:
        """Briefly hides the polls of the GPUs that NVML lists but that have no index label yet.

        A GPU has no label if another GPU still holds its index, which usually means that the driver was reloaded. The
        labels may change only once the kernel log shows the reload, and that record may arrive late.
        """
        without = {address for address in self.indices if self.known[address].identity.index is None}
        self._without_index_since = {
            address: self._without_index_since.get(address, now) for address in without if all_have_answered
        }
        ends = {address: since + _RENUMBERING_TAKES for address, since in self._without_index_since.items()}
        self.awaiting_index = {address for address in without if now < ends.get(address, math.inf)}
        self.next_change_at = min([self.next_change_at, *(end for end in ends.values() if now < end)])

    def _declined_by_driver(
        self, seen: SourceData, bus: Mapping[str, PciDevice], notes: Collection[KernelRecord]
    ) -> set[str]:
        """Returns the addresses of the cards on the bus that the driver has chosen not to manage."""
        never_listed = [
            card for address, card in bus.items() if address in self.known and not self.known[address].identity.uuid
        ]
        if not never_listed or len(bus) <= (seen.driver.count or 0):
            return set()
        working = [card for card in bus.values() if card not in never_listed]
        return startup_causes.declined(never_listed, working, notes, seen.excluded_gpus)

    def _unused_index(self, index: int) -> int:
        """Returns the first free index from `index` upwards, for a GPU that has no address and no UUID."""
        taken = {gpu.identity.index for gpu, _ in self.to_report}
        return next(free for free in itertools.count(index) if free not in taken)

    def _assign_indices(self, seen: SourceData, complete: bool, driver_loaded_at: float, now: float) -> bool:
        """Gives the GPUs their index labels. Returns whether all GPUs have answered since the driver was loaded.

        A GPU keeps its index until the driver is reloaded, and no two GPUs ever share an index. GPUs swap indices only
        after all of them have answered the new driver.
        """

        def has_final_index(gpu: GpuState) -> bool:
            return gpu.numbered_at is not None and gpu.numbered_at >= driver_loaded_at

        answers = {
            address: index
            for address, index in self.indices.items()
            if index in seen.troubles or not (poll := self.known[address].poll) or poll.at >= driver_loaded_at
        }
        all_have_answered = complete and len(answers) == len(self.indices)
        for address, index in answers.items():
            gpu = self.known[address]
            if has_final_index(gpu):
                continue
            index_owner = next((other for other in self.known.values() if other.identity.index == index), gpu)
            if index_owner is not gpu:
                if has_final_index(index_owner) or not (gpu.identity.uuid and all_have_answered):
                    continue
                index_owner.set_index(None, None)
            gpu.set_index(index, now if gpu.identity.uuid else None)
        return all_have_answered


def _trouble_at(index: int, seen: SourceData) -> Trouble | None:
    """Returns the trouble of an index. If NVML calls the index invalid, its list has shrunk and the GPU is unlisted."""
    trouble = seen.troubles.get(index)
    has_shrunk = trouble and trouble.code == driver.INVALID_ARGUMENT and "HandleByIndex" in trouble.call
    return _UNLISTED if has_shrunk else trouble


def _addresses(
    seen: SourceData, gpus: Mapping[str, GpuState], bus: Mapping[str, PciDevice]
) -> tuple[dict[int, str], bool]:
    """Returns the PCI address of each index, and whether every index has answered or failed."""
    count = seen.driver.count or 0
    claims: dict[str, int] = {}
    # After a renumbering, two indices may report the same address. The index that answers polls is the right one.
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
