"""The node's state with no process and no clock: NVML's answers go in, and verdicts and plans come out.

state = State(gpus=2)
state.poll(1, readings={"gpu_row_remap_pending": 1})
assert state.verdicts() == ["ready", "degraded row_remap_pending"]
"""

from dataclasses import replace

from gpu_health.model.facts import MIB, Driver, Identity, Memory, Owner, PciDevice, Process, Trouble
from gpu_health.model.policy import Policy
from gpu_health.monitor import state_format
from gpu_health.monitor.faults import Moment
from gpu_health.monitor.gpu_state import PollHelpers
from gpu_health.monitor.inventory import SourceData
from gpu_health.monitor.node import NodeState
from gpu_health.monitor.probing import plan
from gpu_health.monitor.probing.records import ProbeResult, TargetKey
from gpu_health.monitor.usage import HostProcesses
from gpu_health.sources.kernel_lines import KernelLines
from gpu_health.sources.nvml_messages import RawInstance, RawPoll, RawUsage
from gpu_health.sources.pci import Bus
from gpu_health.verdict.judge import judge

START = 10_000.0
PROBE_PID, GONE_PID = 777, 888


def address(slot):
    return f"0000:{0x10 * (slot + 1):02x}:00.0"


def usage(used=0, total=81920, jobs=None, graphics=None, mode="default"):
    """Sizes are in MiB. `used` includes the listed processes; None is a driver with no memory figure."""

    def in_bytes(sizes):
        return {pid: size and size * MIB for pid, size in (sizes or {}).items()}

    memory = None if used is None else Memory(total * MIB, used * MIB, (total - used) * MIB, 0)
    return RawUsage(mode, memory, in_bytes(jobs), in_bytes(graphics))


class State:
    def __init__(
        self, gpus=2, name="NVIDIA H100", in_container=False, in_job=False, saved=None, is_open=True, **policy
    ):
        self.now, self.policy, self.name = START, Policy(**policy), name
        host = HostProcesses(not in_container, lambda pid: pid == PROBE_PID, lambda pid: pid != GONE_PID)
        self.owners = {}  # by pid; a pid that is not here can't be read

        def describe(gpu, instance, pid, size):
            return Process(pid, size, self.owners.get(pid, Owner()))

        helpers = PollHelpers(self.policy, host, describe, self.owners.get)
        saved = saved or state_format.Saved(1, "boot", START)
        self.node = NodeState(saved, helpers, in_job, lambda gpu: self.policy.probes, lambda gpu, poll: {}, START)
        self._lines, self._answers = KernelLines(), {}
        bus = None if in_job else Bus({address(slot): PciDevice(address(slot), "nvidia", "a") for slot in range(gpus)})
        self.seen = SourceData(bus=bus, sees_host_processes=not in_container)
        if is_open:
            self.list_gpus(*range(gpus))

    def list_gpus(self, *slots):
        """NVML lists these, numbered from 0, and each answers a poll."""
        identities = {n: Identity(address(slot), n, f"GPU-{slot}", self.name) for n, slot in enumerate(slots)}
        self.see(driver=Driver(count=len(slots), opened_at=self.now), identities=identities, troubles={})
        self._answers = {slot: self._answers.get(slot, {}) for slot in slots}
        for identity in identities.values():
            self.node.identified(identity)
        self.wait(0)

    def see(self, **changes):
        self.seen = self.seen._replace(**changes)

    def card(self, slot, **changes):
        """Puts a card on the bus, or changes one."""
        cards = self.seen.bus.gpus
        card = replace(cards.get(address(slot), PciDevice(address(slot))), **changes)
        self.see(bus=self.seen.bus._replace(gpus={**cards, card.address: card}))

    def refuse(self, index, code):
        self.see(troubles={**self.seen.troubles, index: Trouble("error", "nvmlDeviceGetHandleByIndex", code)})
        del self._answers[int(self.seen.identities[index].uuid[4:])]

    def poll(self, slot, **answers):
        """From now on it gives these `use`, `readings`, `erring`, `instances` or `scraped_at`."""
        self._answers[slot] = answers
        self._poll(slot)

    def _poll(self, slot):
        given = self._answers[slot]
        instances = tuple(
            RawInstance(f"MIG-{n}", "1g", n, 0, use, {}) for n, use in enumerate(given.get("instances", ()))
        )
        mig, erring = "instances" in given, frozenset(given.get("erring", ()))
        raw = RawPoll(self.now, 0, given.get("use", usage()), mig, mig, instances, given.get("readings", {}), erring)
        self.node.polled(address(slot), raw._replace(scraped_at=given.get("scraped_at", self.now)), self.now)

    def wait(self, seconds, polls=1):
        """Time passes, with so many polls spread over it."""
        self.now += 0 if polls else seconds
        for _ in range(polls):
            self.now += seconds / polls
            for slot in self._answers:
                self._poll(slot)
        self.facts()

    def log(self, *lines):
        for line in lines:
            if record := self._lines.parse(line, self.now):
                self.node.kernel_record(record, True, Moment(self.now, 0))

    def probe(self, slot, failure=None, target="", times=1, **result):
        key, result = TargetKey(address(slot), target), ProbeResult(failure, **result)
        for _ in range(times):
            self.now += 0.001
            self.node.records.began(key, self.now)
            self.node.records.ended(key, result, self.now)
            self.node.probed(key, result, self.now)

    def facts(self):
        self.node.advance(self.seen, self.now)
        return self.node.facts()

    def judge(self):
        verdict = judge(self.facts(), self.policy, self.now)
        self.node.records.note_explained_failures(verdict, self.policy, self.now)
        return verdict

    def verdicts(self):
        return [" ".join([gpu.state, *sorted(one.reason for one in gpu.conditions)]) for gpu in self.judge().gpus]

    def plan(self, **load):
        facts = self.facts()
        return plan.plan(facts.gpus, facts, self.policy, plan.RunnerLoad(**load), self.now)

    def due(self):
        return [int(key.address[5:7], 16) // 0x10 - 1 for key in self.plan().start]

    def saved(self):
        """As the next daemon would read it."""
        return state_format.decode(state_format.encode(self.node.saved(0, 0)))
