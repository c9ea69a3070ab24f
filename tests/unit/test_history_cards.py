"""`fault_recurring` and the remembered `gpu_missing`, from boot to boot."""

from dataclasses import replace

import pytest

from gpu_health.model.facts import Driver, Facts, Fault, Gpu, Identity, Poll, Trouble
from gpu_health.model.policy import Policy
from gpu_health.model.verdicts import GpuVerdict, Step, condition
from gpu_health.monitor.cards import Cards, in_this_boot
from gpu_health.monitor.changes import ConditionStartTimes
from gpu_health.monitor.state_format import Saved
from gpu_health.verdict import history_rules
from gpu_health.verdict.judge import judge

SLOT, OTHER_SLOT, DAY = "0000:18:00.0", "0000:28:00.0", 86400
CARD, NEW_CARD = Identity(SLOT, 0, "GPU-a", serial="1"), Identity(SLOT, 0, "GPU-b", serial="2")
NEIGHBOUR = Identity(OTHER_SLOT, 1, "GPU-c")


class Machine:
    """Each method is a word of a story."""

    def __init__(self, story):
        self.cards, self.now, self.unix = Cards((), fault_hold=600), 100.0, 1e9
        self.seated = CARD
        self.cards.identify(NEIGHBOUR)
        self.up()
        for word in story.split():
            name, _, argument = word.partition(":")
            getattr(self, name)(*filter(None, [argument]))
            self.wait(1 / DAY)

    def _judged(self, gpu, *reasons, effect=None):
        conditions = [condition(reason, "", Step("")) for reason in reasons]
        conditions = tuple(replace(found, effect=effect or found.effect) for found in conditions)
        self.cards.judged([GpuVerdict(gpu, "ready", True, conditions, gpu.poll)], False, self.now)

    def up(self):
        self.cards.identify(self.seated)
        self.well()

    def well(self):
        self._judged(Gpu(self.seated, Poll(self.now)))

    def fault(self, reason="xid_fault"):
        self._judged(Gpu(self.seated, Poll(self.now)), reason)

    def tolerated(self):
        self._judged(Gpu(self.seated, Poll(self.now)), "xid_fault", effect="notice")

    def asked_to_reboot(self, reasons=""):
        """With the card's own other reason and its neighbour's, as `own/neighbour`."""
        own, _, neighbours = reasons.partition("/")
        request = condition("reset_required", "", Step(""), action="reboot")
        held = {
            self.seated: (request, *([condition(own, "", Step(""))] if own else [])),
            NEIGHBOUR: (condition(neighbours, "", Step("")),) if neighbours else (),
        }
        gpus = ((Gpu(card, Poll(self.now)), conditions) for card, conditions in held.items())
        self.cards.judged([GpuVerdict(gpu, "ready", True, found, gpu.poll) for gpu, found in gpus], False, self.now)

    def lost_unnamed(self):
        self._judged(Gpu(Identity(SLOT), None, Trouble("unlisted"), faults=(Fault("xid", 79, 0, 0),)), "gpu_lost")

    def not_given(self):
        self._judged(Gpu(Identity(SLOT), None, Trouble("unlisted")), "gpu_lost")

    def clear(self):
        self.cards.clear(lambda _: True, self.now)

    def clear_recurring(self):
        self.cards.clear(lambda _: True, self.now, recurring=True)

    def upgrade(self):
        """The last release did not save `has_recurred`."""
        self.cards = Cards((replace(card, has_recurred=False) for card in self.cards.saved()), fault_hold=600)

    def reload(self):
        self.cards.note_repair(self.now)

    def wait(self, days):
        self.now, self.unix = self.now + float(days) * DAY, self.unix + float(days) * DAY

    def clock(self, days):
        self.unix += float(days) * DAY
        self.cards.follow_clock(self.unix - self.now)

    def reboot(self, days_down=0):
        saved = Saved(1, "old", 0, cards=self.cards.saved(), unix_offset=self.unix - self.now, saved_at=self.now)
        self.now, self.unix = 30.0, self.unix + float(days_down) * DAY + 30
        self.cards = Cards(in_this_boot(saved, "new", self.now, self.unix), fault_hold=600)

    def swap(self):
        self.seated = NEW_CARD

    def move(self):
        self.seated = replace(self.seated, address="0000:38:00.0")

    def renumber(self):
        self.cards.identify(replace(NEIGHBOUR, address=SLOT))

    def recurs(self):
        card = self.cards.of(self.seated, has_failed=False)
        gpu = Gpu(self.seated, card_faults=card.faults, has_recurred=card.has_recurred)
        return bool(list(history_rules.recurring(gpu, self.now)))


@pytest.mark.parametrize(
    ("story", "recurs"),
    [
        ("fault reboot up fault reboot up fault", True),
        ("fault reboot up fault reboot up", False),
        ("fault clear well fault reload well fault reboot up", True),
        ("fault wait:1 well fault wait:1 well fault", True),
        ("fault wait:1 fault wait:1 fault", False),
        ("fault well fault well fault", False),
        ("fault clear fault clear fault", False),
        ("fault clear well fault clear well fault clear well", True),
        ("fault clear well fault clear well fault reboot up clear reboot up clear", True),
        ("fault clear well fault clear well fault clear_recurring well", False),
        ("fault clear well fault clear well fault clear_recurring well fault clear well fault", False),
        ("fault clear well fault clear_recurring well fault", False),
        ("fault clear_recurring well fault clear well fault clear well fault", True),
        ("fault reboot:4 up fault reboot:4 up fault", False),
        ("fault reboot:3 up fault reboot:3 up fault", True),
        ("fault reboot:3 up fault reboot:3 up fault wait:1", True),
        ("fault reboot up fault reboot up fault reboot:30 up wait:30 fault clear well", True),
        ("fault reboot up fault reboot up fault upgrade wait:7 well", False),
        ("fault reboot up fault reboot up fault upgrade well wait:7", True),
        ("fault clear well clock:365 fault reboot up clock:-730 fault reboot up", True),
        # For one boot, or for a part of it, the clock is 30 days ahead or years behind.
        ("fault reboot up fault reboot:30 up reboot:-30 up fault", True),
        ("fault reboot up fault reboot:30 up fault reboot:-30 up", True),
        ("fault reboot up fault reboot:30 up clock:-30 fault", True),
        ("fault reboot up fault reboot up fault reboot:30 up reboot:-30 up", True),
        ("fault reboot up fault reboot:-9000 up reboot:9000 up fault", True),
        ("fault reboot up fault reboot:30 up fault", False),
        ("fault reboot up fault reboot:30 up wait:8 reboot:-30 up fault", False),
        ("fault reboot up fault reboot:30 up clear_recurring reboot:-30 up fault", False),
        ("fault reboot up fault reboot:-365 up wait:7 fault", False),
        ("fault reboot up fault reboot up fault reboot swap up", False),
        ("fault reboot up fault reboot up fault reboot move up", True),
        ("fault reboot lost_unnamed reboot lost_unnamed reboot up", True),
        ("reboot not_given reboot not_given reboot not_given reboot up", False),
        ("fault:driver_hung reboot up " * 3, False),
        ("fault:probe_failed reboot up " * 3, False),
        ("fault:row_remap_failed reboot up " * 3, False),
        ("tolerated reboot up " * 3, False),
        ("asked_to_reboot:/gpu_lost reboot up " * 3, False),
        ("asked_to_reboot:/reset_required reboot up " * 3, False),
        ("asked_to_reboot:xid_fault/reset_required reboot up " * 3, True),
        ("asked_to_reboot:/reset_required fault:gpu_lost reboot up " * 3, True),
        ("asked_to_reboot reboot up " * 3, True),
    ],
)
def test_fault_recurring(story, recurs):
    assert Machine(story).recurs() == recurs


@pytest.mark.parametrize(
    ("story", "is_absent"),
    [
        ("fault reboot", True),
        ("fault:driver_hung reboot reboot:30", True),
        ("fault reboot renumber", True),
        ("fault", False),
        ("reboot", False),
        ("fault clear well reboot", False),
        ("fault reboot up", False),
        ("fault reboot up reboot", False),
        ("fault reboot move up", False),
        ("fault reboot swap up", False),
        ("fault reboot clear reboot", False),
    ],
)
def test_card_that_did_not_come_back(story, is_absent):
    assert [card.uuid for card in Machine(story).cards.absent(())] == ["GPU-a"] * is_absent


@pytest.mark.parametrize(
    ("changes", "policy", "reasons"),
    [
        ({}, Policy(), ["gpu_missing"]),
        ({}, Policy(expect_gpus=2), ["gpu_missing"]),
        ({}, Policy(expect_gpus=1), []),
        ({"driver": Driver()}, Policy(), []),
        ({"driver": Driver(count=2)}, Policy(), []),
    ],
)
def test_missing_is_said_once_and_only_when_every_card_is_known(changes, policy, reasons):
    facts = Facts((Gpu(NEIGHBOUR, Poll(0)),), Driver(count=1), absent_cards=(CARD,))
    assert [found.reason for found in judge(replace(facts, **changes), policy, 0).conditions] == reasons


def test_recurring_fault_is_no_evidence_that_a_gpu_works():
    gpu = Gpu(CARD, None, Trouble("error", code=999), card_faults=(0, 1, 2))
    assert judge(Facts((gpu,), Driver(count=1)), Policy(), 3).gpus[0].state == "unknown"


@pytest.mark.parametrize(
    ("reason", "back_at", "was_ready", "since"),
    [
        ("compute_prohibited", 101, False, 5),
        ("compute_prohibited", 101, True, 101),
        ("thermal_slowdown", 160, True, 5),
        ("thermal_slowdown", 1000, True, 1000),
    ],
)
def test_condition_keeps_its_date_across_a_restart(reason, back_at, was_ready, since):
    dates, empty = ConditionStartTimes({"": {reason: 5}}, Policy(), now=100), judge(Facts(), Policy(), 100)
    dates.add_start_times(empty, was_ready, back_at - 1)
    dated = dates.add_start_times(replace(empty, conditions=(condition(reason, "", Step("")),)), True, back_at)
    assert dated.conditions[0].since == since
