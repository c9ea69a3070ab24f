"""What the workers have said of the driver and of each index. It stands until a later worker says otherwise.

Callers that wait for a fresh poll of one GPU.

Works out whose query crashed a worker, and keeps that GPU, or the Xid events, out of the next ones for a while.
"""

from __future__ import annotations

import asyncio
import logging
from dataclasses import replace
from typing import NamedTuple, Protocol

from typing_extensions import assert_never

from gpu_health.children.nvml import protocol
from gpu_health.children.nvml.protocol import Subject
from gpu_health.common.text import printable
from gpu_health.model.facts import GPU_IS_LOST, RESET_REQUIRED, Driver, Identity, SourceStatus, Trouble
from gpu_health.sources import nvml_messages
from gpu_health.sources.child import Malformed, count_malformed, wait_while_running
from gpu_health.sources.nvml_messages import RawPoll


class _Look(NamedTuple):
    gpu_index: int
    asked_at: float
    polled_at: asyncio.Future[float | None]


class FreshPollWaiters:
    def __init__(self) -> None:
        self._waiting: list[_Look] = []

    async def wait(self, index: int, asked_at: float, timeout: float) -> float | None:
        """When the next poll that begins from `asked_at` on ended. None if it failed, or did not come in time."""
        look = _Look(index, asked_at, asyncio.get_running_loop().create_future())
        self._waiting.append(look)
        try:
            await wait_while_running([look.polled_at], timeout)
        finally:
            self._waiting.remove(look)
        return look.polled_at.result() if look.polled_at.done() else None

    def polled(self, index: int, began: float, ended: float) -> None:
        for look in self._waiting:
            if look.gpu_index == index and began >= look.asked_at and not look.polled_at.done():
                look.polled_at.set_result(ended)

    def fail(self, index: int | None = None) -> None:
        """Those of one GPU, or all."""
        for look in self._waiting:
            if index in (None, look.gpu_index) and not look.polled_at.done():
                look.polled_at.set_result(None)


_INTERVALS = 12  # polls for which a subject is first left out, and for which a new worker's threads take turns
_SHORTEST = 5.0
_MAX_DOUBLINGS = 4
_SHORT_TURN, _LONG_TURN = 1.0, 5.0  # seconds after which the next thread starts anyway


class CrashIsolation:
    def __init__(self, poll_interval: float) -> None:
        self._period = max(_SHORTEST, _INTERVALS * poll_interval)
        self.left_out: dict[Subject, float] = {}  # until when
        self.take_turns_until = 0.0
        self.longest_turn = _SHORT_TURN
        self._crashes: dict[Subject, int] = {}
        self._in_turn: list[Subject] = []

    def new_worker(self, now: float) -> None:
        self._in_turn.clear()
        if self.take_turns_until > now:  # a slow start must not use up the time
            self.take_turns_until = now + self._period
        for subject, until in self.left_out.items():
            if now > until + 2 * self._period:  # it has been back for long enough
                self._crashes.pop(subject, None)

    def turn(self, subject: Subject, begins: bool) -> None:
        if begins:
            self._in_turn.append(subject)
        elif subject in self._in_turn:
            self._in_turn.remove(subject)

    def crashed(self, now: float) -> Subject | None:
        """What is now left out, if one subject was to blame."""
        took_turns, self.take_turns_until = now < self.take_turns_until, now + self._period
        if not took_turns:
            self.longest_turn = _SHORT_TURN
        elif len(set(self._in_turn)) > 1 and self.longest_turn < _LONG_TURN:  # the earlier one may just be slow
            self.longest_turn = _LONG_TURN
            return None
        subject = self._in_turn[-1] if took_turns and self._in_turn else None  # any earlier open turn has hung
        if subject is None or subject == "node":
            return None
        crashes = self._crashes[subject] = self._crashes.get(subject, 0) + 1
        self.left_out[subject] = now + self._period * 2 ** min(crashes - 1, _MAX_DOUBLINGS)
        return subject


_MAX_LOGGED = 100
_SAID_ONCE = ("opened", "failed", "count", "library_replaced")  # only a new worker would repeat these

log = logging.getLogger(__name__)


class Listener(Protocol):
    def identified(self, identity: Identity) -> None: ...
    def polled(self, address: str, poll: RawPoll) -> None: ...
    def heard_xid(self, address: str, xid: int, earliest: float) -> None:
        """The Xid happened between `earliest` and now: an event can wait in the driver's queue."""

    def changed(self) -> None: ...


class NvmlState:
    """It has no clock and starts nothing. `Nvml` reads from it whether the worker should be replaced."""

    def __init__(self, listener: Listener, looks: FreshPollWaiters, isolation: CrashIsolation, driver: Driver) -> None:
        self._listener, self._looks, self._isolation = listener, looks, isolation
        self.driver = driver
        self.identities: dict[int, Identity] = {}
        self.troubles: dict[int, Trouble] = {}
        self.events: SourceStatus | None = None
        self._logged: set[str] = set()
        self.new_worker()

    def new_worker(self) -> None:
        self.needs_new_worker = False
        self.polled_at: float | None = None  # when this worker last had an answer from a GPU
        self._hangs = False
        self._answering: set[int] = set()
        self._counted = False
        self._count_failure: protocol.Failed | None = None  # held back while a GPU still answers

    @property
    def all_silent(self) -> bool:
        """No GPU answers, and a call hangs."""
        return not self._answering and self._hangs

    @property
    def all_failing(self) -> bool:
        count = self.driver.count
        return not self._answering and count is not None and all(index in self.troubles for index in range(count))

    # What the supervisor finds

    def set_driver_trouble(self, trouble: Trouble | None) -> None:
        self._set_driver(replace(self.driver, trouble=trouble))

    def gpu_crashed_worker(self, index: int, how: str) -> None:
        self.troubles[index] = Trouble("crash", detail=how)

    def worker_ended(self) -> None:
        self._set_driver(replace(self.driver, opened_at=None))

    def node_call_hangs(self, trouble: Trouble) -> None:
        indices = range(self.driver.count or 0)
        all_hung = bool(indices) and all(i in self.troubles and self.troubles[i].kind == "hung" for i in indices)
        if self.polled_at is None and not all_hung:  # once a GPU has answered, each is judged by its own calls
            earlier = self.driver.trouble
            self.set_driver_trouble(earlier if earlier and earlier.kind == "hung" else trouble)
        elif self._answering and self._is_news(trouble.call):
            log.warning("an NVML call hangs, so GPUs that come or go won't be noticed", extra={"call": trouble.call})

    # What the worker says

    def take(self, message: protocol.Message | Malformed, now: float) -> None:
        if isinstance(message, Malformed):
            self._on_malformed(message)
        elif message["kind"] == "poll":
            self._on_poll(message, now)
        elif message["kind"] == "heartbeat":
            self._on_heartbeat(message)
        elif message["kind"] == "identity":
            identity = self.identities[message["index"]] = nvml_messages.identity(message)
            self._listener.identified(identity)
        elif message["kind"] == "refused":
            self._on_refused(message)
        elif message["kind"] == "xid":
            self._listener.heard_xid(printable(message["address"]), message["xid"], min(message["earliest"], now))
        elif message["kind"] == "events":
            self.events = SourceStatus(not message["problem"], printable(message["problem"]))
            self._listener.changed()
        elif message["kind"] == "opened":
            version, cuda_version = printable(message["version"]), printable(message["cuda_version"])
            self._set_driver(replace(self.driver, version=version, cuda_version=cuda_version, opened_at=now))
        elif message["kind"] == "failed":
            self._on_failed(message)
        elif message["kind"] == "count":
            self._on_count(message["count"])
        elif message["kind"] == "library_replaced":
            log.warning("the NVML library was replaced; opening it afresh", extra={"path": printable(message["path"])})
            self.needs_new_worker = True
        elif message["kind"] == "turn":
            self._isolation.turn(message["subject"], message["begins"])
        elif message["kind"] == "bug":
            self._on_bug(message)
        else:
            assert_never(message)

    def _on_poll(self, message: protocol.Poll, now: float) -> None:
        index = message["index"]
        if index not in self.identities:
            count_malformed(f"a poll of GPU {index}, which has not been identified")
            self._on_malformed(Malformed("poll", index))
            return
        poll = nvml_messages.poll(message)
        self._listener.polled(self.identities[index].address, poll)
        self.polled_at = now
        self._answering.add(index)
        self.troubles.pop(index, None)
        if self.driver.trouble:
            self.set_driver_trouble(None)
        self._looks.polled(index, poll.began, poll.began + poll.took)

    def _on_refused(self, message: protocol.Refused) -> None:
        if self.driver.trouble and self.driver.trouble.kind == "crash":
            self.set_driver_trouble(None)
        self._set_trouble(message["index"], Trouble("error", printable(message["call"]), message["code"]))

    def _on_malformed(self, message: Malformed) -> None:
        """A GPU's last good poll must not go on standing for it."""
        if message.kind in _SAID_ONCE:
            self.needs_new_worker = True
        if (index := message.gpu_index) is not None and index < (self.driver.count or 0):
            if message.kind == "identity":  # its polls may now be another GPU's
                self.identities.pop(index, None)
            self._set_trouble(index, Trouble("bug", detail="a malformed message from the NVML worker"))

    def _on_bug(self, message: protocol.Bug) -> None:
        subject, error = message["subject"], printable(message["error"])
        if self._is_news(error):
            log.error("a thread of the NVML worker failed", extra={"subject": subject, "error": error})
        if subject == "node":
            self.set_driver_trouble(Trouble("crash", detail=error))
            self.needs_new_worker = True
        elif subject != "events":  # that thread reports its own status
            self._set_trouble(subject, Trouble("bug", detail=error))

    def _on_failed(self, message: protocol.Failed) -> None:
        self._count_failure = message if self._answering else None
        if self._answering:
            return
        self.troubles = {index: trouble for index, trouble in self.troubles.items() if trouble.kind != "hung"}
        self.events = SourceStatus(False, "NVML does not answer")
        trouble = Trouble("error", printable(message["call"]), message["code"])
        self._set_driver(replace(self.driver, trouble=trouble, library_version=printable(message["library"])))
        self.needs_new_worker = True  # pynvml never unloads its library, so only a new process can recover

    def _on_count(self, count: int) -> None:
        first, self._counted, self._count_failure = not self._counted, True, None
        earlier = self.driver.trouble
        if earlier and earlier.code not in (0, GPU_IS_LOST, RESET_REQUIRED):  # the GPUs only shared the driver's error
            self.troubles = {index: trouble for index, trouble in self.troubles.items() if trouble.code != earlier.code}
        if first and count != self.driver.count:
            self.identities.clear()  # an earlier worker's indices may have meant other GPUs
            self.troubles = {index: trouble for index, trouble in self.troubles.items() if trouble.kind == "crash"}
        self._answering &= set(range(count))
        # A worker that keeps crashing may well get this far, so only a GPU's answer ends that trouble.
        still_crashing = count and earlier and earlier.kind == "crash"
        self._set_driver(replace(self.driver, count=count, trouble=earlier if still_crashing else None))

    def _on_heartbeat(self, message: protocol.Heartbeat) -> None:
        self._hangs = bool(message["stuck"])
        for stuck in message["stuck"]:
            trouble = Trouble("hung", printable(stuck["call"]), since=stuck["since"], starting=stuck["starting"])
            if isinstance(stuck["subject"], int):
                self._set_trouble(stuck["subject"], trouble)
            else:
                self.node_call_hangs(trouble)

    def _set_trouble(self, index: int, trouble: Trouble) -> None:
        self._answering.discard(index)
        self._looks.fail(index)
        earlier = self.troubles.get(index)
        if not (earlier and earlier.kind == trouble.kind == "hung"):  # a hang is as old as its first call
            self.troubles[index] = trouble
        if self._count_failure and not self._answering:
            self._on_failed(self._count_failure)
        self._listener.changed()

    def _set_driver(self, driver: Driver) -> None:
        self.driver = driver
        self._listener.changed()

    def _is_news(self, problem: str) -> bool:
        """So that a problem that comes with every poll is logged once."""
        if problem in self._logged or len(self._logged) >= _MAX_LOGGED:
            return False
        self._logged.add(problem)
        return True
