"""Holds what the NVML workers have reported about the driver and each GPU.

The state outlives a worker: each report stays valid until a later report replaces it.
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

# The length of CrashIsolation's period, in poll intervals. After a crash, the new worker's threads call NVML one at a
# time for one period. A GPU that crashes a worker for the first time is also not queried for one period.
_POLLS_PER_PERIOD = 12
_SHORTEST_PERIOD = 5.0
_MAX_DOUBLINGS = 4
# While the threads call NVML one at a time, the next thread waits at most this many seconds for the previous thread.
_SHORT_TURN, _LONG_TURN = 1.0, 5.0

_MAX_LOGGED = 100
# A worker does not repeat these messages, so a new worker is needed if one is lost.
_MESSAGES_SENT_ONCE = ("opened", "failed", "count", "library_replaced")

log = logging.getLogger(__name__)


class _Waiter(NamedTuple):
    """One caller's wait for a new poll of one GPU."""

    gpu_index: int
    asked_at: float
    polled_at: asyncio.Future[float | None]


class FreshPollWaiters:
    """Tracks the callers that wait for a new poll of a GPU."""

    def __init__(self) -> None:
        self._waiting: list[_Waiter] = []

    async def wait(self, index: int, asked_at: float, timeout: float) -> float | None:
        """Waits for a poll that begins at or after `asked_at`, and returns the time when that poll ended.

        Returns None if the poll failed or did not come in time.
        """
        waiter = _Waiter(index, asked_at, asyncio.get_running_loop().create_future())
        self._waiting.append(waiter)
        try:
            await wait_while_running([waiter.polled_at], timeout)
        finally:
            self._waiting.remove(waiter)
        return waiter.polled_at.result() if waiter.polled_at.done() else None

    def polled(self, index: int, began: float, ended: float) -> None:
        for waiter in self._waiting:
            if waiter.gpu_index == index and began >= waiter.asked_at and not waiter.polled_at.done():
                waiter.polled_at.set_result(ended)

    def fail(self, index: int | None = None) -> None:
        """Ends the waits for one GPU as failed, or the waits for all GPUs if `index` is None."""
        for waiter in self._waiting:
            if index in (None, waiter.gpu_index) and not waiter.polled_at.done():
                waiter.polled_at.set_result(None)


class CrashIsolation:
    """Finds which subject crashed a worker, and leaves that subject out of the next workers for a while.

    A subject is what one of the worker's threads queries: a GPU, the Xid events, or the node as a whole. After a crash,
    the threads of the next worker take turns to call NVML. If that worker crashes too, the subject whose turn it was is
    the cause.
    """

    def __init__(self, poll_interval: float) -> None:
        self._period = max(_SHORTEST_PERIOD, _POLLS_PER_PERIOD * poll_interval)
        self.left_out: dict[Subject, float] = {}  # the time until which each subject is left out
        self.take_turns_until = 0.0
        self.longest_turn = _SHORT_TURN
        self._crashes: dict[Subject, int] = {}
        self._open_turns: list[Subject] = []

    def new_worker(self, now: float) -> None:
        self._open_turns.clear()
        if self.take_turns_until > now:  # A slow start of the worker must not shorten the period of turns.
            self.take_turns_until = now + self._period
        for subject, until in self.left_out.items():
            if now > until + 2 * self._period:  # The subject has worked for two periods, so reset its count of crashes.
                self._crashes.pop(subject, None)

    def turn(self, subject: Subject, begins: bool) -> None:
        """Records that a subject's turn has begun or ended."""
        if begins:
            self._open_turns.append(subject)
        elif subject in self._open_turns:
            self._open_turns.remove(subject)

    def crashed(self, now: float) -> Subject | None:
        """Records a crash. Returns the subject that is now left out, or None if no single subject is the cause."""
        took_turns, self.take_turns_until = now < self.take_turns_until, now + self._period
        if not took_turns:
            self.longest_turn = _SHORT_TURN
        elif len(set(self._open_turns)) > 1 and self.longest_turn < _LONG_TURN:
            # Turns overlapped, and the earlier turn may only have been slow. Try again with longer turns.
            self.longest_turn = _LONG_TURN
            return None
        # The latest turn caused the crash. An earlier turn that is still open has hung.
        subject = self._open_turns[-1] if took_turns and self._open_turns else None
        if subject is None or subject == "node":
            return None
        crashes = self._crashes[subject] = self._crashes.get(subject, 0) + 1
        self.left_out[subject] = now + self._period * 2 ** min(crashes - 1, _MAX_DOUBLINGS)
        return subject


class Listener(Protocol):
    """Receives what the worker reports."""

    def identified(self, identity: Identity) -> None: ...
    def polled(self, address: str, poll: RawPoll) -> None: ...
    def heard_xid(self, address: str, xid: int, earliest: float) -> None:
        """Receives an Xid that happened between `earliest` and now. Events can wait in the driver's queue."""

    def changed(self) -> None: ...


class NvmlState:
    """The state of the driver and the GPUs, built from the workers' messages.

    This class reads no clock and starts no process. `NvmlSupervisor` reads the state to decide whether to replace the
    worker.
    """

    def __init__(
        self, listener: Listener, waiters: FreshPollWaiters, isolation: CrashIsolation, driver: Driver
    ) -> None:
        self._listener, self._waiters, self._isolation = listener, waiters, isolation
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
        # A failure to count the GPUs, which is not reported while any GPU answers.
        self._count_failure: protocol.Failed | None = None

    @property
    def is_hung_with_no_answers(self) -> bool:
        """Returns whether an NVML call hangs while no GPU answers."""
        return not self._answering and self._hangs

    @property
    def all_failing(self) -> bool:
        count = self.driver.count
        return not self._answering and count is not None and all(index in self.troubles for index in range(count))

    # The supervisor calls these methods with what it observes.

    def set_driver_trouble(self, trouble: Trouble | None) -> None:
        self._set_driver(replace(self.driver, trouble=trouble))

    def gpu_crashed_worker(self, index: int, how: str) -> None:
        self.troubles[index] = Trouble("crash", detail=how)

    def worker_ended(self) -> None:
        self._set_driver(replace(self.driver, opened_at=None))

    def node_call_hangs(self, trouble: Trouble) -> None:
        """Records a hang in an NVML call that is not about one GPU, such as the call that counts the GPUs."""
        indices = range(self.driver.count or 0)
        all_hung = bool(indices) and all(i in self.troubles and self.troubles[i].kind == "hung" for i in indices)
        if self.polled_at is None and not all_hung:  # Once any GPU has answered, each GPU is judged by its own calls.
            earlier = self.driver.trouble
            self.set_driver_trouble(earlier if earlier and earlier.kind == "hung" else trouble)
        elif self._answering and self._should_log(trouble.call):
            log.warning("an NVML call hangs, so added or removed GPUs won't be noticed", extra={"call": trouble.call})

    # These methods handle the worker's messages.

    def handle_message(self, message: protocol.Message | Malformed, now: float) -> None:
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
            log.warning(
                "the NVML library was replaced; loading the new one", extra={"path": printable(message["path"])}
            )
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
            count_malformed(f"the worker sent a poll of GPU {index} before it sent that GPU's identity")
            self._on_malformed(Malformed("poll", index))
            return
        poll = nvml_messages.poll(message)
        self._listener.polled(self.identities[index].address, poll)
        self.polled_at = now
        self._answering.add(index)
        self.troubles.pop(index, None)
        if self.driver.trouble:
            self.set_driver_trouble(None)
        self._waiters.polled(index, poll.began, poll.began + poll.took)

    def _on_refused(self, message: protocol.Refused) -> None:
        if self.driver.trouble and self.driver.trouble.kind == "crash":
            self.set_driver_trouble(None)
        self._set_trouble(message["index"], Trouble("error", printable(message["call"]), message["code"]))

    def _on_malformed(self, message: Malformed) -> None:
        """Handles a dropped message. Records a `Trouble` for its GPU, so that the GPU's old poll is not trusted."""
        if message.kind in _MESSAGES_SENT_ONCE:
            self.needs_new_worker = True
        if (index := message.gpu_index) is not None and index < (self.driver.count or 0):
            if message.kind == "identity":  # The index may now belong to another GPU.
                self.identities.pop(index, None)
            self._set_trouble(index, Trouble("bug", detail="a malformed message from the NVML worker"))

    def _on_bug(self, message: protocol.Bug) -> None:
        subject, error = message["subject"], printable(message["error"])
        if self._should_log(error):
            log.error("a thread of the NVML worker failed", extra={"subject": subject, "error": error})
        if subject == "node":
            self.set_driver_trouble(Trouble("crash", detail=error))
            self.needs_new_worker = True
        elif subject != "events":  # The thread for Xid events reports its own status.
            self._set_trouble(subject, Trouble("bug", detail=error))

    def _on_failed(self, message: protocol.Failed) -> None:
        self._count_failure = message if self._answering else None
        if self._answering:
            return
        self.troubles = {index: trouble for index, trouble in self.troubles.items() if trouble.kind != "hung"}
        self.events = SourceStatus(False, "NVML does not answer")
        trouble = Trouble("error", printable(message["call"]), message["code"])
        self._set_driver(replace(self.driver, trouble=trouble, library_version=printable(message["library"])))
        self.needs_new_worker = True  # pynvml never unloads its library, so only a new process can recover.

    def _on_count(self, count: int) -> None:
        first, self._counted, self._count_failure = not self._counted, True, None
        earlier = self.driver.trouble
        # The driver has recovered, so clear the same error from the GPUs.
        if earlier and earlier.code not in (0, GPU_IS_LOST, RESET_REQUIRED):
            self.troubles = {index: trouble for index, trouble in self.troubles.items() if trouble.code != earlier.code}
        if first and count != self.driver.count:
            self.identities.clear()  # An earlier worker may have numbered the GPUs differently.
            self.troubles = {index: trouble for index, trouble in self.troubles.items() if trouble.kind == "crash"}
        self._answering &= set(range(count))
        # A worker can count the GPUs and still crash afterwards, so only a GPU's answer clears a crash.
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
        self._waiters.fail(index)
        earlier = self.troubles.get(index)
        # A hang keeps the start time of the first call that hung.
        if not (earlier and earlier.kind == trouble.kind == "hung"):
            self.troubles[index] = trouble
        if self._count_failure and not self._answering:
            self._on_failed(self._count_failure)
        self._listener.changed()

    def _set_driver(self, driver: Driver) -> None:
        self.driver = driver
        self._listener.changed()

    def _should_log(self, problem: str) -> bool:
        """Returns True only the first time for each problem, so that a problem in every poll is logged once."""
        if problem in self._logged or len(self._logged) >= _MAX_LOGGED:
            return False
        self._logged.add(problem)
        return True
