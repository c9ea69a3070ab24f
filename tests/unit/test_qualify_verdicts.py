"""What the results of qualify, and a run that is under way, do to a GPU's verdict."""

from dataclasses import replace

import pytest

from gpu_health.model.facts import Identity
from gpu_health.model.qualification import Qualification, QualifyRun
from gpu_health.monitor.cards import in_this_boot
from gpu_health.monitor.state_format import Saved
from gpu_health.sources.nvml_messages import RawPoll
from states import START, State, address, usage

CHILD, STRANGER = 501, 502
FAILED, SLOW = "unavailable qualify_failed", "degraded qualify_slow"


class Story:
    """Each method is a word of a story about the card in slot 0."""

    def __init__(self, story):
        self.boot_id, self.results, self.uuid, self.answers = "boot", [], "GPU-0", {}
        self._start(None)
        for word in story.split():
            name, _, argument = word.partition(":")
            if name in ("passed", "slow", "failed", "cant_tell"):
                self._add(name, argument and f"MIG-{argument}")
            else:
                getattr(self, name)(*filter(None, [argument]))
            self.state.node.cards.take_results({"GPU-0": self.results}, self.boot_id, self.state.now, 1e9)
            self.state.wait(1)
            self.state.node.judged(self.state.judge(), self.state.now)

    def _start(self, saved):
        self.state = State(gpus=1, saved=saved, probe_interval=0)
        self.state.now += 100 * len(self.results)
        card = Identity(address(0), 0, self.uuid)
        self.state.node.identified(card)
        self.state.see(identities={0: card})
        self.state.node.cards.identify(card)
        self.state.poll(0, **self.answers)

    def _add(self, outcome, target):
        stamp = {"number": len(self.results) + 1, "unix": 1e9, "boot_id": self.boot_id, "at": self.state.now}
        self.results.append(Qualification("GPU-0", address(0), outcome, target, **stamp))

    def clear(self):
        self.state.node.clear([address(0)], self.state.now)

    def hold(self):
        self.state.wait(7200, polls=2)
        self.state.probe(0)

    def reload(self):
        self.state.log("NVRM: loading NVIDIA UNIX x86_64 Kernel Module  580.65.06")

    def fault(self):
        self.state.log(f"NVRM: Xid (PCI:{address(0)[:-2]}): 95, pid=1, name=python, Uncontained")

    def restart(self):
        self._start(self.state.saved())

    def reboot(self):
        self.boot_id += "+"
        saved = replace(self.state.saved(), saved_at=self.state.now, unix_offset=1e9 - self.state.now)
        self._start(Saved(1, self.boot_id, START, cards=in_this_boot(saved, self.boot_id, START, 1e9 + 60)))

    def forget(self):
        """The file of results is removed."""
        self.results = []

    def card(self, uuid):
        self.uuid = uuid

    def mig(self, count="0"):
        self.answers = {"instances": [usage()] * int(count)} if int(count) else {}
        self.state.poll(0, **self.answers)


THREE_FAULTS = "fault reboot fault reboot fault reboot"


@pytest.mark.parametrize(
    ("story", "verdict"),
    [
        ("passed", "ready"),
        ("cant_tell", "ready"),
        ("failed hold reload hold restart reboot hold", FAILED),
        ("failed forget reboot", FAILED),
        ("failed cant_tell cant_tell", FAILED),
        ("failed reboot passed", "ready"),
        ("failed slow", SLOW),
        ("passed failed", FAILED),
        ("failed clear restart reboot", "ready"),
        ("failed clear failed", FAILED),
        ("failed card:GPU-new reboot", "ready"),
        ("failed card:GPU-new reboot card:GPU-0 reboot", FAILED),
        ("slow hold cant_tell reboot", SLOW),
        ("slow passed", "ready"),
        ("slow clear", "ready"),
        ("mig:2 failed:1", "degraded qualify_failed"),
        ("mig:2 failed:1 passed:0", "degraded qualify_failed"),
        ("mig:2 failed:1 passed:1", "ready"),
        ("mig:2 failed:1 mig", FAILED),
        ("mig:2 failed:1 mig passed mig:2", "ready"),
        ("mig:2 passed:0 failed:1 mig:1", FAILED),
        ("mig:2 slow:1 mig", "ready"),
        ("failed mig:2 passed:0", FAILED),
        ("failed mig:2 passed:0 passed:1 mig", "ready"),
        (THREE_FAULTS, "degraded fault_recurring"),
        (f"{THREE_FAULTS} passed reboot", "ready"),
        (f"{THREE_FAULTS} clear restart", "degraded fault_recurring"),
        (f"{THREE_FAULTS} passed fault reboot fault reboot", "ready"),
        (f"{THREE_FAULTS} cant_tell", "degraded fault_recurring"),
        (f"{THREE_FAULTS} slow", "degraded fault_recurring qualify_slow"),
        (f"{THREE_FAULTS} mig:2 passed:0", "degraded fault_recurring"),
        (f"{THREE_FAULTS} mig:2 passed:0 passed:1", "ready"),
        ("fault reboot fault reboot passed fault reboot", "ready"),
        (f"passed {THREE_FAULTS}", "degraded fault_recurring"),
        ("failed reboot reboot reboot reboot", FAILED),
    ],
)
def test_what_holds(story, verdict):
    assert Story(story).state.verdicts() == [verdict]


@pytest.mark.parametrize(
    ("story", "by"),
    [
        ("passed", "qualify"),
        ("slow cant_tell restart", "qualify"),
        ("passed hold", "probe"),
        ("passed reboot", None),
        ("failed", None),
        ("cant_tell", None),
    ],
)
def test_right_data_is_proof_for_one_boot(story, by):
    proof = Story(story).state.facts().gpus[0].proof("")
    assert (proof and proof.by) == by


def poll_during(state, run, use):
    state.now += 1
    state.see(qualifying={"GPU-0": {"": run}})
    raw = RawPoll(state.now, 0, use, False, False, (), {}, frozenset())
    state.node.polled(address(0), raw, state.now, state.seen.qualifying)
    return state.facts().gpus[0].poll.usage


@pytest.mark.parametrize(
    ("how", "listed", "left", "is_unexplained"),
    [
        ({}, [CHILD], [], False),
        ({}, [CHILD, STRANGER], [STRANGER], False),
        ({}, [STRANGER], [STRANGER], False),
        ({"pids_are_listed": False}, [STRANGER], [], False),
        ({"pids_are_listed": False}, [CHILD, STRANGER], [STRANGER], False),
        ({"pids_are_listed": False}, [], [], False),
        ({"pids_are_listed": False, "is_ours": True}, [STRANGER], [STRANGER], True),
    ],
)
def test_only_its_own_children_are_taken_out(how, listed, left, is_unexplained):
    run = QualifyRun(START + 60, frozenset([CHILD]), **how)
    seen = poll_during(State(gpus=1), run, usage(81800, jobs=dict.fromkeys(listed, 1000)))
    assert ([process.pid for process in seen.processes], bool(seen.unexplained)) == (left, is_unexplained)


def test_a_run_is_busy_unprobed_and_no_proof_even_if_its_child_outlives_it():
    state, held = State(), usage(81800, jobs={CHILD: 81800}, mode="exclusive_process")
    poll_during(state, QualifyRun(START + 60, frozenset([CHILD])), held)
    assert state.verdicts() == ["busy exclusive_mode qualifying", "ready"]
    assert (state.due(), list(state.plan().skip.values())) == ([1], ["in_use"])
    state.see(qualifying={})
    state.poll(0, use=held)
    assert state.verdicts()[0] == "busy exclusive_held exclusive_mode memory_full"
    assert state.facts().gpus[0].proof("") is None


def test_a_run_on_one_instance_leaves_the_other_free():
    state = State(gpus=1)
    state.poll(0, instances=[usage(), usage()])
    state.see(qualifying={"GPU-0": {"MIG-0": QualifyRun(START + 60)}})
    gpu = state.judge().gpus[0]
    assert [gpu.state, *(mig.state for mig in gpu.instances)] == ["ready", "busy", "ready"]
    assert [key.target for key in state.plan().start] == ["MIG-1"]


def test_no_fault_clears_for_want_of_a_probe_during_a_run():
    state = State(gpus=1)
    state.poll(0, readings={"gpu_recovery_action": 0})
    state.log(f"NVRM: Xid (PCI:{address(0)[:-2]}): 95, pid=1, name=python, Uncontained")
    state.see(qualifying={"GPU-0": {"": QualifyRun(START + 7200)}})
    state.wait(3600, polls=2)
    assert state.verdicts() == ["unavailable qualifying xid_fault"]
