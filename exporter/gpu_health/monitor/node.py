"""Holds everything that is remembered about the node.

The event methods and `advance` change the state, and `facts` only reads it. No method reads a clock: the caller passes
the time in.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import replace

from gpu_health.model import selection
from gpu_health.model.facts import NODE, Facts, Fault, Gpu, Identity, KernelRecord, Owner, Pause, Poll, Proof, Trouble
from gpu_health.model.qualification import Qualification, QualifyRun
from gpu_health.model.verdicts import Verdict
from gpu_health.monitor import cards
from gpu_health.monitor.cards import Cards
from gpu_health.monitor.faults import ErrorCounts, FaultTracker, Moment, ReceivedXid
from gpu_health.monitor.gpu_state import GpuState, PollHelpers
from gpu_health.monitor.hangs import HangTracker
from gpu_health.monitor.inventory import Inventory, SourceData
from gpu_health.monitor.node_tenants import NodeTenants
from gpu_health.monitor.probing import plan
from gpu_health.monitor.probing.records import ProbeRecords, ProbeResult, TargetKey
from gpu_health.monitor.state_format import Saved, SavedGpu
from gpu_health.sources.nvml_messages import RawPoll
from gpu_health.verdict import clearing, cuda_rules, fault_rules, memory

# The most unpaired Xid reports to save, so that the state file stays small during a flood of Xids. A report is unpaired
# while only NVML or only the kernel log has reported the error.
_MAX_UNPAIRED = 2000
_NO_ERRORS = ErrorCounts()


class NodeState:
    """The state of the node, from which the facts for each verdict are built."""

    def __init__(
        self,
        saved: Saved,
        helpers: PollHelpers,
        only_listed: bool,
        is_probed: Callable[[Gpu], bool],
        allocations: Callable[[Identity, Poll | None], Mapping[str, tuple[Owner, ...]]],
        now: float,
    ) -> None:
        self._saved, self._helpers, self._is_probed, self._allocations = saved, helpers, is_probed, allocations
        self._policy = helpers.policy
        self._inventory = Inventory(saved.gpus, self._policy.expect_gpus, only_listed)
        self._faults = FaultTracker(self._policy, saved)
        self.cards, self._only_listed = Cards(saved.cards, self._policy.fault_hold), only_listed
        self._seen, self._driver_version = SourceData(), saved.driver_version
        self._paused: set[TargetKey] = set()
        self.hangs = HangTracker(saved.hangs, self._policy)
        # Each GPU comes with the reason why NVML has no answer for it, or None.
        self._gpus: list[tuple[GpuState, Trouble | None]] = []
        self.records = ProbeRecords()
        self.tenants = NodeTenants(saved, self._policy.stale_after, helpers.owner_of, now)
        for gpu in saved.gpus:
            for target, failure in gpu.failing.items():
                self.records.restore(
                    TargetKey(gpu.identity.address, target), failure, gpu.failed_at.get(target, saved.first_start)
                )
            for target, pid in gpu.stuck_probes.items():
                self.records.got_stuck(TargetKey(gpu.identity.address, target), pid)

    # Events

    def identified(self, identity: Identity) -> bool:
        """Records the card that NVML found. Returns whether the slot held another card earlier in this boot."""
        if was_swapped := self._inventory.identify(identity):
            self._faults.forget_card(identity.address)
            self.records.forget_card(identity.address)
            self.tenants.by_address.pop(identity.address, None)
        return was_swapped

    def polled(
        self, address: str, raw: RawPoll, now: float, qualifying: Mapping[str, Mapping[str, QualifyRun]] = {}
    ) -> None:
        """Records the poll of one GPU, and the jobs and pods that the poll found."""
        gpu = self._inventory.known[address]
        self.hangs.answered(address)
        contexts, runs = self.records.contexts(address, raw.began), qualifying.get(gpu.identity.uuid, {})
        poll = gpu.update(raw, contexts, runs, self._helpers, now)
        for target in gpu.follow_job_starts(poll, self._policy):
            self.records.job_worked(TargetKey(address, target))
        given = [owner for owners in self._allocations(gpu.identity, poll).values() for owner in owners]
        self.tenants.polled(address, poll.usage.processes or (), given, poll.at)

    def nvml_xid(self, address: str, xid: int, earliest: float, moment: Moment) -> ReceivedXid | None:
        """Records an Xid event from NVML. Returns the Xid with its owners, or None if it was already counted."""
        received = self._faults.nvml_xid(address, xid, earliest, moment)
        # If the kernel's record came first, the event adds nothing to it.
        return self._tie_to_owners(received, moment.now) if received.counted else None

    def kernel_record(self, record: KernelRecord, live: bool, moment: Moment, times: int = 1) -> ReceivedXid | None:
        """Records a line of the kernel log. If the line is an Xid, returns the Xid with its owners.

        `times` is how often the line was repeated. It must be 1 while an NVML event for this Xid still waits for its
        kernel record.
        """
        if record.kind == "driver_loaded":
            self.records.request_probes(lambda key: (self.records.get(key).began or math.inf) < record.at)
            self.cards.note_repair(record.at)
            self.hangs.driver_loaded(record.at)
        received = self._faults.kernel_record(record, live, moment, times)
        return received and self._tie_to_owners(received, moment.now)

    def _tie_to_owners(self, xid: ReceivedXid, now: float) -> ReceivedXid:
        owners, is_certain = self.tenants.hit_by(xid.record, xid.severity == "critical", now)
        xid = xid._replace(owners=owners, is_certain=is_certain)
        self._faults.of(xid.record.address).note_hits(xid)
        return xid

    def probed(self, key: TargetKey, result: ProbeResult, now: float) -> None:
        """Records a fault if the probe computed a wrong result. If the probe passed, records that a context worked."""
        if result.failure and result.failure.error == "wrong_result":
            fault = Fault("wrong_result", 0, now, now, detail=result.failure.detail, target=key.target)
            self._faults.of(key.address).add_fault(fault)
        elif not (result.failure or result.skip):
            self._inventory.known[key.address].set_proof(key.target, Proof(now, "probe"))

    def judged(self, verdict: Verdict, now: float) -> bool:
        """Counts each card's faults from the verdict. Returns whether a new verdict is needed."""
        return self.cards.judged(verdict.gpus, verdict.driver_up is False, now)

    def driver_closed(self, now: float) -> None:
        """Forgets the polls when NVML is closed for a pause, because the GPUs may be reset or changed meanwhile."""
        self.cards.note_repair(now)
        for gpu in self._inventory.known.values():
            gpu.forget_poll()

    def clear(self, addresses: Collection[str] | None, now: float, recurring: bool = False) -> int:
        """Forgets the faults of the given GPUs, or of the whole node for None. Returns how many faults there were.

        With `recurring`, the count towards `fault_recurring` starts again too.
        """
        for address, gpu in self._inventory.known.items():
            if addresses is None or address in addresses:
                gpu.forget_best_links()
                for target in self.records.of(address):
                    self.records.clear_failure(TargetKey(address, target))
        self.records.request_probes(lambda key: addresses is None or key.address in addresses)

        def is_cleared(address: str) -> bool:
            return addresses is None or (address != NODE and address in addresses)

        return self._faults.clear(is_cleared) + self.cards.clear(is_cleared, now, recurring)

    def was_reset(self, addresses: Collection[str], at: float) -> None:
        """Forgets the faults that these GPUs had before their reset ended. The same call may be repeated."""
        for address in self._faults.errors.keys() & set(addresses):
            self._faults.of(address).drop_faults(lambda fault: fault.last_at <= at)

    # Updates as time passes

    def advance(self, seen: SourceData, now: float) -> Facts:
        """Takes in what the sources report, ends the faults that have cleared, and returns the resulting facts."""
        seen = seen._replace(driver=replace(seen.driver, trouble=self.hangs.of_driver(seen.driver, now)))
        self._seen, inventory, faults = seen, self._inventory, self._faults
        self._driver_version = seen.driver.version or self._driver_version
        for address, errors in faults.errors.items():
            if any(map(fault_rules.describe_loss, errors.faults.values())):
                inventory.add(address)  # the GPU may have left the bus before this process started
        inventory.update(seen, faults.notes.values(), faults.driver_loaded_at, now)
        self._gpus = [
            (gpu, self.hangs.of_gpu(gpu.identity.address, trouble, now) if gpu.identity.address else trouble)
            for gpu, trouble in inventory.to_report
        ]
        for gpu, trouble in self._gpus:
            gpu.drop_stale_readings(now - self._policy.stale_after)
            if trouble:
                gpu.note_trouble()
            elif gpu.poll:
                self.records.drop_missing_targets(gpu.identity.address, gpu.poll)
                self.cards.follow_targets(gpu.identity.uuid, gpu.poll.targets())
        # Until the kernel log is being read, an old kernel record may still arrive and match an NVML event.
        if "kmsg" in seen.sources and seen.sources["kmsg"].up:
            faults.merger.forget_old(now)
        facts = self.facts()
        has_new_records = self._follow_targets(facts)
        return self.facts() if self._drop_cleared_faults(facts, now) or has_new_records else facts

    def _follow_targets(self, facts: Facts) -> bool:
        """Adds probe records for new targets, and asks for probes after a pause. Returns whether records changed."""
        was_paused, self._paused, has_added = self._paused, set(), False
        for gpu in facts.gpus:
            for target in plan.targets(gpu) if gpu.identity.address else ():
                key = TargetKey(gpu.identity.address, target)
                if target not in gpu.probes and self._is_probed(gpu):
                    self.records.add(key)
                    has_added = True
                if facts.pause or gpu.is_paused(target):
                    self._paused.add(key)
        # Anything may have been done to a GPU during a pause, so the GPU is probed again afterwards.
        if resumed := {key.address for key in was_paused - self._paused}:
            self.records.request_probes(lambda key: key.address in resumed and key not in self._paused)
        return has_added or bool(resumed)

    def _drop_cleared_faults(self, facts: Facts, now: float) -> bool:
        """Drops the faults and probe failures that are over. Returns whether anything may have been dropped."""
        policy, has_ended = self._policy, bool(facts.faults)
        if facts.faults:
            self._faults.of(NODE).drop_faults(lambda fault: clearing.has_expired(fault, policy, now))
        for gpu in facts.gpus:
            for target in gpu.probes:
                if clearing.failure_has_lapsed(gpu, target, facts, policy, now):
                    self.records.clear_failure(TargetKey(gpu.identity.address, target))
                    has_ended = True
            if done := [fault for fault in gpu.faults if clearing.has_cleared(fault, gpu, facts, policy, now)]:
                self._faults.of(gpu.identity.address).drop_faults(done.__contains__)
                has_ended = True
        return has_ended

    # Reading the state

    @property
    def next_change_at(self) -> float:
        """Returns the time at which the facts will change even if no source reports anything."""
        return self._inventory.next_change_at

    def index_of(self, address: str) -> int | None:
        return self._inventory.indices.get(address)

    def may_match_nvml_event(self, record: KernelRecord) -> bool:
        """Says whether the kernel record may describe an error that NVML has already reported."""
        return self._faults.merger.awaits_record(record.address, record.code)

    def with_full_address(self, record: KernelRecord) -> KernelRecord:
        address = self._inventory.full_address(record.address)
        return record if address == record.address else replace(record, address=address)

    def card_in(self, address: str) -> tuple[Identity, bool]:
        """Returns the card in a slot, and whether the answer is a guess.

        Until NVML gives a card's UUID, the card is assumed to be the last card that was seen in the slot.
        """
        gpu = self._inventory.known.get(address)
        if (gpu and gpu.identity.uuid) or address == NODE:
            return gpu.identity if gpu else Identity(), False
        card = self.cards.in_slot(address)
        return card.identity if card else gpu.identity if gpu else Identity(address), True

    def polls(self) -> dict[Identity, Poll]:
        return {gpu.identity: gpu.poll for gpu in self._inventory.known.values() if gpu.poll}

    def facts(self) -> Facts:
        seen, faults = self._seen, self._faults
        gpus = tuple(self._gpu(gpu, trouble) for gpu, trouble in self._gpus)
        return Facts(
            gpus,
            seen.driver,
            seen.bus and self._inventory.on_bus,
            tuple(faults.errors.get(NODE, _NO_ERRORS).faults.values()),
            dict(faults.kernel_events),
            dict(faults.last_kernel_event),
            sources=seen.sources,
            pause=_strongest_pause(pause for pause in seen.pauses if not pause.gpus),
            sees_host_processes=seen.sees_host_processes,
            first_start=self._saved.first_start,
            driver_loaded_at=faults.driver_loaded_at,
            notes=tuple(faults.notes.values()),
            has_nvswitch=bool(seen.bus and seen.bus.has_nvswitch),
            access=seen.access,
            awake_since=seen.awake_since,
            machine=memory.with_gpus(seen.machine, gpus),
            excluded_gpus=seen.excluded_gpus,
            passed_through=len(seen.bus.passed_through) if seen.bus else 0,
            absent_cards=() if self._only_listed else self.cards.absent(self._unnamed_slots()),
        )

    def _unnamed_slots(self) -> set[str]:
        """Returns the addresses of the cards whose UUID is unknown, including cards passed through to a VM."""
        passed_through = self._seen.bus.passed_through if self._seen.bus else ()
        return {
            *passed_through,
            *(gpu.identity.address for gpu, _ in self._inventory.to_report if not gpu.identity.uuid),
        }

    def _gpu(self, state: GpuState, trouble: Trouble | None) -> Gpu:
        seen, address = self._seen, state.identity.address
        errors = self._faults.errors.get(address, _NO_ERRORS) if address else _NO_ERRORS
        counted, card = errors.frozen(), self.cards.of(state.identity, has_failed=trouble is not None)
        gpu = Gpu(
            state.identity,
            None if address in self._inventory.awaiting_index else state.poll,
            trouble,
            state.trouble_free_since,
            seen.bus.gpus.get(address) if seen.bus else None,
            counted.faults,
            counted.xids,
            counted.last_xid,
            self.records.of(address),
            dict(state.best),
            self._allocations(state.identity, state.poll),
            self._proofs(state, card.qualified),
            xid_heard_at=errors.xid_heard_at,
            hidden_instances=seen.hidden_instances.get(address, 0),
            xid_hits=counted.hits,
            card_faults=card.faults,
            has_recurred=card.has_recurred,
            qualifying=seen.qualifying.get(state.identity.uuid, {}),
            qualified={result.target: result for result in card.qualified},
            qualify_findings=cards.findings(card),
        )
        names = [name for pause in seen.pauses for name in pause.gpus]
        return replace(gpu, probes_paused=frozenset(selection.targets(gpu, names))) if names else gpu

    def _proofs(self, state: GpuState, results: Iterable[Qualification]) -> dict[str, Proof]:
        """Returns each target's latest proof that a new context worked.

        A `qualify` result counts as a proof only in the boot in which it ran.
        """
        proofs = dict(state.proofs)
        for result in results:
            is_current = result.boot_id == self._saved.boot_id and state.poll and result.target in state.poll.targets()
            if result.proves and is_current and (result.target not in proofs or proofs[result.target].at < result.at):
                proofs[result.target] = Proof(result.at, "qualify")
        return proofs

    def saved(self, kmsg_position: int, kmsg_stamp: float | None) -> Saved:
        faults = self._faults
        return replace(
            self._saved,
            gpus=tuple(map(self._saved_gpu, self._inventory.known.values())),
            errors={
                address: errors.frozen() for address, errors in faults.errors.items() if errors.counts or errors.faults
            },
            kernel_events=dict(faults.kernel_events),
            last_kernel_event=dict(faults.last_kernel_event),
            notes=tuple(faults.notes.values()),
            driver_loaded_at=faults.driver_loaded_at,
            cards=self.cards.saved(),
            hangs=self.hangs.saved(),
            driver_version=self._driver_version,
            kmsg_position=kmsg_position,
            kmsg_stamp=kmsg_stamp,
            unpaired=tuple(itertools.islice(faults.merger, _MAX_UNPAIRED)),
        )

    def _saved_gpu(self, gpu: GpuState) -> SavedGpu:
        failing, failed_at, stuck = {}, {}, {}
        for target, record in self.records.of(gpu.identity.address).items():
            if record.stuck_pid:
                stuck[target] = record.stuck_pid
            if record.failure and cuda_rules.is_confirmed(record, self._policy) and record.excuse != "condition":
                failing[target], failed_at[target] = record.failure, record.failed_at or 0
        tenants = self.tenants.by_address.get(gpu.identity.address)
        stays = tenants.saved() if tenants else ()
        return gpu.saved(failing=failing, failed_at=failed_at, stuck_probes=stuck, tenants=stays)


def _strongest_pause(pauses: Iterable[Pause]) -> Pause | None:
    """Returns the pause that matters most: a full pause before a pause of probes, and then the last to end."""
    return max(pauses, key=lambda pause: (not pause.probes_only, pause.until or math.inf), default=None)
