"""All that is remembered of the node. Events and `advance` write it, `facts` only reads, and the time is passed in."""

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
from gpu_health.monitor.probing import plan
from gpu_health.monitor.probing.records import ProbeRecords, ProbeResult, TargetKey
from gpu_health.monitor.state_format import Saved, SavedGpu
from gpu_health.monitor.tenants import Tenants
from gpu_health.sources.nvml_messages import RawPoll
from gpu_health.verdict import clearing, cuda_rules, fault_rules, memory

_MAX_UNPAIRED = 2000  # in the state file, which must stay small in a storm
_PID_IS_FRESH = 60.0  # an older record's pid may have gone to another process
_NO_ERRORS = ErrorCounts()


class NodeState:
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
        self._gpus: list[tuple[GpuState, Trouble | None]] = []  # with what keeps NVML from answering
        self.records = ProbeRecords()
        self._tenants: dict[str, Tenants] = {}  # by address
        for gpu in saved.gpus:
            tenants = self._tenants[gpu.identity.address] = Tenants(gpu.tenants, self._policy.stale_after)
            running = (tenant.owner for tenant in gpu.tenants if any(map(helpers.owner_of, tenant.pids)))
            tenants.resume(running, saved.saved_at, now)
            for target, failure in gpu.failing.items():
                self.records.restore(
                    TargetKey(gpu.identity.address, target), failure, gpu.failed_at.get(target, saved.first_start)
                )
            for target, pid in gpu.stuck_probes.items():
                self.records.got_stuck(TargetKey(gpu.identity.address, target), pid)

    # Events

    def identified(self, identity: Identity) -> bool:
        """Returns whether the slot has held another card in this boot."""
        if was_swapped := self._inventory.identify(identity):
            self._faults.forget_card(identity.address)
            self.records.forget_card(identity.address)
            self._tenants.pop(identity.address, None)
        return was_swapped

    def polled(
        self, address: str, raw: RawPoll, now: float, qualifying: Mapping[str, Mapping[str, QualifyRun]] = {}
    ) -> None:
        gpu = self._inventory.known[address]
        self.hangs.answered(address)
        contexts, runs = self.records.contexts(address, raw.began), qualifying.get(gpu.identity.uuid, {})
        poll = gpu.update(raw, contexts, runs, self._helpers, now)
        if address not in self._tenants:
            self._tenants[address] = Tenants((), self._policy.stale_after)
        given = [owner for owners in self._allocations(gpu.identity, poll).values() for owner in owners]
        self._tenants[address].update(poll.usage.processes or (), given, poll.at)

    def nvml_xid(self, address: str, xid: int, earliest: float, moment: Moment) -> ReceivedXid | None:
        heard = self._faults.nvml_xid(address, xid, earliest, moment)
        return self._tie_to_owners(heard, moment.now) if heard.counted else None  # its record has said more

    def kernel_record(self, record: KernelRecord, live: bool, moment: Moment, times: int = 1) -> ReceivedXid | None:
        """More than one time only of an Xid that no NVML event awaits."""
        if record.kind == "driver_loaded":
            self.records.want(lambda key: (self.records.get(key).began or math.inf) < record.at)
            self.cards.note_repair(record.at)
            self.hangs.driver_loaded(record.at)
        heard = self._faults.kernel_record(record, live, moment, times)
        return heard and self._tie_to_owners(heard, moment.now)

    def _tie_to_owners(self, xid: ReceivedXid, now: float) -> ReceivedXid:
        record, is_critical = xid.record, xid.severity == "critical"
        xid = xid._replace(owners=self._owners_hit(record, is_critical, now))
        self._faults.of(record.address).note_hits(xid)
        return xid

    def _owners_hit(self, record: KernelRecord, is_critical: bool, now: float) -> tuple[Owner, ...]:
        culprit = None
        tenants = self._tenants.get(record.address) or Tenants((), 0)
        if record.pid and (culprit := tenants.owner_of(record.pid)) is None and now - record.at < _PID_IS_FRESH:
            culprit = self._helpers.owner_of(record.pid)  # it may have come since the last poll
        return tenants.hit_by(record.at, culprit, hits_everyone=is_critical)

    def probed(self, key: TargetKey, result: ProbeResult, now: float) -> None:
        if result.failure and result.failure.error == "wrong_result":
            fault = Fault("wrong_result", 0, now, now, detail=result.failure.detail, target=key.target)
            self._faults.of(key.address).add_fault(fault)
        elif not (result.failure or result.skip):
            self._inventory.known[key.address].prove(key.target, Proof(now, "probe"))

    def judged(self, verdict: Verdict, now: float) -> bool:
        """Counts each card's faults. Returns whether that calls for a new verdict."""
        return self.cards.judged(verdict.gpus, verdict.driver_up is False, now)

    def let_go(self, now: float) -> None:
        """The GPUs may be quite different when we next look."""
        self.cards.note_repair(now)
        for gpu in self._inventory.known.values():
            gpu.forget_poll()

    def clear(self, addresses: Collection[str] | None, now: float) -> int:
        """Forgets the faults of those GPUs, or with None of the whole node. Returns how many there were."""
        for address, gpu in self._inventory.known.items():
            if addresses is None or address in addresses:
                gpu.forget_best()
                for target in self.records.of(address):
                    self.records.forgive(TargetKey(address, target))
        self.records.want(lambda key: addresses is None or key.address in addresses)

        def is_cleared(address: str) -> bool:
            return addresses is None or (address != NODE and address in addresses)

        return self._faults.clear(is_cleared) + self.cards.clear(is_cleared, now)

    # Time

    def advance(self, seen: SourceData, now: float) -> Facts:
        """Takes in what the sources hold, ends what has run its time, and returns the facts after that."""
        seen = seen._replace(driver=replace(seen.driver, trouble=self.hangs.of_driver(seen.driver, now)))
        self._seen, inventory, faults = seen, self._inventory, self._faults
        self._driver_version = seen.driver.version or self._driver_version
        for address, errors in faults.errors.items():
            if any(map(fault_rules.describe_loss, errors.faults.values())):
                inventory.add(address)  # it may have left the bus before we started
        inventory.survey(seen, faults.notes.values(), faults.driver_loaded_at, now)
        self._gpus = [
            (gpu, self.hangs.of_gpu(gpu.identity.address, trouble, now) if gpu.identity.address else trouble)
            for gpu, trouble in inventory.ours
        ]
        for gpu, trouble in self._gpus:
            gpu.drop_stale_readings(now - self._policy.stale_after)
            if trouble:
                gpu.note_trouble()
            elif gpu.poll:
                self.records.keep_only(gpu.identity.address, gpu.poll)
                self.cards.follow_targets(gpu.identity.uuid, gpu.poll.targets())
        if "kmsg" in seen.sources and seen.sources["kmsg"].up:  # until then, an old record may yet find its event
            faults.merger.forget_old(now)
        facts = self.facts()
        has_new_records = self._follow_targets(facts)
        return self.facts() if self._end_what_has_cleared(facts, now) or has_new_records else facts

    def _follow_targets(self, facts: Facts) -> bool:
        """Returns whether the probes' records have changed."""
        was_paused, self._paused, has_added = self._paused, set(), False
        for gpu in facts.gpus:
            for target in plan.targets(gpu) if gpu.identity.address else ():
                key = TargetKey(gpu.identity.address, target)
                if target not in gpu.probes and self._is_probed(gpu):
                    self.records.add(key)
                    has_added = True
                if facts.pause or gpu.is_paused(target):
                    self._paused.add(key)
        # Anything may have been done to a GPU during a pause.
        if resumed := {key.address for key in was_paused - self._paused}:
            self.records.want(lambda key: key.address in resumed and key not in self._paused)
        return has_added or bool(resumed)

    def _end_what_has_cleared(self, facts: Facts, now: float) -> bool:
        """Returns whether anything may have ended."""
        policy, has_ended = self._policy, bool(facts.faults)
        if facts.faults:
            self._faults.of(NODE).drop_faults(lambda fault: clearing.has_expired(fault, policy, now))
        for gpu in facts.gpus:
            for target in gpu.probes:
                if clearing.failure_has_lapsed(gpu, target, facts, policy, now):
                    self.records.forgive(TargetKey(gpu.identity.address, target))
                    has_ended = True
            if done := [fault for fault in gpu.faults if clearing.has_cleared(fault, gpu, facts, policy, now)]:
                self._faults.of(gpu.identity.address).drop_faults(done.__contains__)
                has_ended = True
        return has_ended

    # Reading

    @property
    def look_again_at(self) -> float:
        """When the facts will change with no news from any source."""
        return self._inventory.look_again_at

    def index_of(self, address: str) -> int | None:
        return self._inventory.indices.get(address)

    def is_awaited(self, record: KernelRecord) -> bool:
        """Whether it may be the record of an NVML event that has been counted."""
        return self._faults.merger.awaits_record(record.address, record.code)

    def with_full_address(self, record: KernelRecord) -> KernelRecord:
        address = self._inventory.resolve(record.address)
        return record if address == record.address else replace(record, address=address)

    def card_in(self, address: str) -> tuple[Identity, bool]:
        """And whether that is a guess: until NVML names a card, it is taken for the last one that the slot held."""
        gpu = self._inventory.known.get(address)
        if (gpu and gpu.identity.uuid) or address == NODE:
            return gpu.identity if gpu else Identity(), False
        card = self.cards.in_slot(address)
        return card.identity if card else gpu.identity if gpu else Identity(address), True

    def tenants_at(self, address: str, when: float) -> tuple[Owner, ...]:
        return self._tenants[address].at(when) if address in self._tenants else ()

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
            pause=_longest(pause for pause in seen.pauses if not pause.gpus),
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
        guests = self._seen.bus.passed_through if self._seen.bus else ()
        return {*guests, *(gpu.identity.address for gpu, _ in self._inventory.ours if not gpu.identity.uuid)}

    def _gpu(self, state: GpuState, trouble: Trouble | None) -> Gpu:
        seen, address = self._seen, state.identity.address
        errors = self._faults.errors.get(address, _NO_ERRORS) if address else _NO_ERRORS
        counted, card = errors.frozen(), self.cards.of(state.identity, has_failed=trouble is not None)
        gpu = Gpu(
            state.identity,
            None if address in self._inventory.awaiting_index else state.poll,
            trouble,
            state.calm_since,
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
            qualifying=seen.qualifying.get(state.identity.uuid, {}),
            qualified={result.target: result for result in card.qualified},
            qualify_findings=cards.findings(card),
        )
        names = [name for pause in seen.pauses for name in pause.gpus]
        return replace(gpu, probes_paused=frozenset(selection.targets(gpu, names))) if names else gpu

    def _proofs(self, state: GpuState, results: Iterable[Qualification]) -> dict[str, Proof]:
        """Like any other, a proof by `qualify` is for one boot."""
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
        tenants = self._tenants.get(gpu.identity.address)
        stays = tenants.saved() if tenants else ()
        return gpu.saved(failing=failing, failed_at=failed_at, stuck_probes=stuck, tenants=stays)


def _longest(pauses: Iterable[Pause]) -> Pause | None:
    return max(pauses, key=lambda pause: (not pause.probes_only, pause.until or math.inf), default=None)
