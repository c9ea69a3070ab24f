"""One node and its exporter, for the controller's rules: no process, and a clock that the test turns."""

import json

from msgspec.json import decode, encode
from msgspec.structs import replace

import status_documents
from gpu_health.common.text import iso_time
from gpu_health.kubernetes import decision, reading
from gpu_health.kubernetes.decision import TaintBudget, TaintPolicy
from gpu_health.kubernetes.objects import Node, Taint
from gpu_health.kubernetes.record import Record
from gpu_health.model.reasons import REASONS

START = 1_800_000_000
POLICY = TaintPolicy(True, "gpu-health-exporter/unavailable", 0.1, setup_grace=600, patience=1800)
OWN_TAINT = POLICY.taint
ADMINS = Taint("example.com/fans", "", "NoSchedule")
ANY = TaintBudget()


def condition(reason, since=START):
    return status_documents.condition(reason, since=iso_time(since)) | {
        "message": f"It has {reason}.",
        "fix": "Mend it.",
    }


def device(*reasons, since=START, passed=START - 100, skipped=None, processes=(), allocations=()):
    effects = [REASONS[reason].effect for reason in reasons]
    return {
        "state": next((each for each in ("unavailable", "unknown", "degraded") if each in effects), "ready"),
        "conditions": [condition(reason, since) for reason in reasons],
        "processes": list(processes),
        "allocations": list(allocations),
        "probe": {"success": True, "last_success": passed and iso_time(passed), "error": None, "skipped": skipped},
    }


def names(slot, uuid=None):
    return {"gpu": slot, "uuid": uuid or f"GPU-{slot}", "pci_bus_id": f"0000:{slot}a:00.0"}


def gpu(slot, *reasons, uuid=None, instances=(), **more):
    return names(slot, uuid) | device(*reasons, **more) | {"mig_instances": list(instances)}


def status(*gpus, time=START, reasons=(), **more):
    conditions = [condition(reason) for reason in reasons]
    document = {"demo": False, "ready": True, "time": iso_time(time), "history": [], "recent_xids": []}
    return status_documents.with_fit(document | {"node": "", "conditions": conditions, "gpus": list(gpus)} | more)


def entry(slot, reason, time, owners=(), **more):
    fields = {"kind": "fault", "xid": None, "severity": "", "makes_unfit": True, "detail": "So."}
    return names(slot) | fields | {"time": iso_time(time), "reason": reason, "owners": list(owners)} | more


class World:
    """Each step begins from the stored record alone, as after a restart."""

    def __init__(self, *taints, policy=POLICY):
        self.node, self.policy, self.now, self.events = Node("n", "uid", 1, taints=taints), policy, START, []

    def sees(self, *gpus, history=(), budget=ANY, after=10, **more):
        polled = reading.parse_status(json.dumps(status(*gpus, time=self.now + after, **more)).encode())
        polled = polled._replace(history=reading.parse_history(json.dumps({"events": history}).encode()))
        return self.step(polled, budget, after)

    def step(self, polled, budget=ANY, after=10):
        """Returns the reasons of the new Events."""
        self.now += after
        plan = decision.decide(self.node, "ns/exporters", polled, self.policy, budget, self.now)
        record, taints, is_cordoned = plan
        self.events = list(record.pending_events)
        stored = decode(encode(replace(record, pending_events=())), type=Record)
        self.has_changed = bool(self.events) or stored != self.node.record or plan.changes_spec_of(self.node)
        self.set_cordon(is_cordoned)
        self.node = self.node._replace(record=stored, taints=taints, condition=decision.node_condition(stored))
        return [event.reason for event in self.events]

    def set_cordon(self, is_cordoned):
        self.node = self.node._replace(is_cordoned=is_cordoned)

    def set_taints(self, *taints):
        self.node = self.node._replace(taints=taints)

    @property
    def is_tainted(self):
        return OWN_TAINT in self.node.taints

    @property
    def says(self):
        return f"{self.node.condition.status} {self.node.condition.reason}"
