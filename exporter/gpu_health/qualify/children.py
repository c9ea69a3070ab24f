"""Runs the passes of `qualify` on several GPUs at once, and collects what they measure.

In a round, each subject has a child of its own, so that a hang or a crash stays with it. When those have ended, one
more child tries the links between the GPUs that are left. So no GPU ever has two contexts, as exclusive mode demands.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import itertools
import json
import math
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from typing_extensions import assert_never

from gpu_health.children.launcher import Launcher
from gpu_health.children.stress.measurements import (
    DeviceUnderTest,
    FailureKind,
    Measurements,
    OpenContext,
    PassFailure,
    PeerLink,
    Progress,
    Stage,
)
from gpu_health.children.stress.protocol import Answer, Command, Message
from gpu_health.common.text import printable
from gpu_health.qualify.surroundings import move_near
from gpu_health.sources.child import Child, Decoder, Malformed, describe_exit, was_killed
from gpu_health.sources.cuda import pinned_environment

OwnPass = Literal["memory", "host", "compute"]

_DECODER: Decoder[Message] = Decoder(Message)
# A pass reports five times a second, so once its time is up, much less than the timeout shows a hang.
_OVERDUE_SHARE, _OVERDUE_AT_LEAST = 0.2, 5.0
LONGEST_ROUND = 600.0
# Shares of a round. The compute pass has what is left.
_MEMORY_SHARE, _HOST_SHARE, _MOST_FOR_PEERS = 0.25, 0.1, 1 / 3
_LONGEST_TURN = 0.5  # seconds of host transfers; a GPU rests while it waits for its turn
# Seconds for cuInit, at least; and for each GPU, to free its memory, make another context and try its links.
_PEERS_START, _PEERS_EACH = 3.0, 1.5
_WINDING_UP = 0.5  # seconds for a child to end
_FREED_WITHIN = 15.0  # and at most: the driver frees one process's memory at a time, and no signal hurries it
_TURN_OVERRUN = 3.0  # seconds after which the others no longer wait for a GPU's host transfers


class NoAnswer(Exception):
    def __init__(self, failure: PassFailure) -> None:
        self.failure = failure


@dataclass
class Round:
    seconds: float
    end: float  # by the monotonic clock
    peers: int
    slowest_start: float = 0.0  # of a child so far; the one for the peers will hardly be quicker

    @property
    def peers_begin(self) -> float:
        needed = max(_PEERS_START, self.slowest_start) + _PEERS_EACH * self.peers if self.peers > 1 else 0
        return self.end - min(needed, _MOST_FOR_PEERS * self.seconds)


def patience(timeout: float, time_left: float) -> float:
    """The longest silence that is no hang."""
    return min(timeout, max(time_left, _OVERDUE_SHARE * timeout, _OVERDUE_AT_LEAST))


class StressChild:
    """Talks to one child that runs the passes, and says why it gave no answer.

    Call `started`, then `ask`, and `child.ended` in any case. After a NoAnswer the child is of no use.
    """

    def __init__(self, launcher: Launcher, uuids: Sequence[str], timeout: float, stage: Stage) -> None:
        """CUDA numbers the devices in the order of `uuids`. `timeout` is the longest silence that is no hang."""
        self._timeout, self._stage = timeout, stage
        self._spoke = False
        self._outcome: Answer | PassFailure | None = None
        self._on_fraction: Callable[[float], None] | None = None
        self._heard: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        environment = {**pinned_environment(",".join(uuids)), **launcher.environment}
        try:
            self.child = Child(launcher.stress, [str(len(uuids))], environment, self._on_message)
        except OSError as error:
            raise NoAnswer(PassFailure(stage, "ours", f"Python can't be started: {error}")) from None
        _DECODER.prepare()

    async def started(self) -> None:
        """Until cuInit has returned."""
        await self._answer(math.inf)

    async def ask(
        self,
        stage: Stage,
        command: Command,
        *arguments: object,
        due: float = math.inf,
        on_fraction: Callable[[float], None] | None = None,
    ) -> Answer:
        """`due` is when, by the monotonic clock, waiting begins to hold up the run."""
        self._stage, self._on_fraction = stage, on_fraction
        self.child.send(json.dumps([command, *arguments]))
        return await self._answer(due)

    async def let_go(self) -> None:
        """Ends it. Freeing a large memory takes the driver a while, and the next child needs the GPU to itself."""
        self.child.end()
        await self.child.wait(timeout=self._timeout)
        if not self.child.exited.done():
            raise NoAnswer(PassFailure(self._stage, "timeout", f"its context did not end in {self._timeout:g} s"))

    async def _answer(self, due: float) -> Answer:
        while self._outcome is None:
            self._heard = asyncio.get_running_loop().create_future()
            longest = patience(self._timeout, due - time.monotonic())
            await self.child.wait(self._heard, timeout=longest)
            if not self._heard.done():
                raise NoAnswer(PassFailure(self._stage, *self._why_silent(longest)))
        outcome, self._outcome = self._outcome, None
        if isinstance(outcome, PassFailure):
            raise NoAnswer(outcome)
        return outcome

    def _why_silent(self, seconds: float) -> tuple[FailureKind, str]:
        if not self.child.exited.done():
            if self._spoke:
                return "timeout", f"no answer for {round(seconds, 1):g} s"
            return "ours", "Python did not start in time"
        status = self.child.exited.result()
        if was_killed(status):
            return "killed", describe_exit(status)
        if self._spoke and status < 0:
            return "crash", describe_exit(status)
        return "ours", ": ".join([describe_exit(status), *map(printable, list(self.child.last_words)[-1:])])

    def _on_message(self, line: bytes) -> None:
        self._spoke = True
        message = _DECODER.decode(line)
        if isinstance(message, Malformed):
            if message.kind in ("answered", "failed"):  # no other will follow, and that must not pass for a hang
                self._outcome = PassFailure(self._stage, "ours", "the child's answer was malformed")
        elif message["kind"] == "alive":
            if self._on_fraction:
                self._on_fraction(message["fraction"])
        elif message["kind"] == "answered":
            self._outcome = message["answer"]
        elif message["kind"] == "failed":
            detail, error = printable(message["detail"]), printable(message["error"])
            self._outcome = PassFailure(
                self._stage, "ours" if message["ours"] else "cuda", detail, error, message["code"]
            )
        else:
            assert_never(message)
        if not self._heard.done():
            self._heard.set_result(None)


async def _always(uuid: str) -> bool:
    return True


class StressRun:
    """Cancel `run` to stop. `results`, `holdings` and `pids` can be read at any time, and afterwards."""

    def __init__(
        self,
        launcher: Launcher,
        subjects: Sequence[DeviceUnderTest],
        seconds: float,
        timeout: float,
        on_progress: Callable[[Progress], None] = lambda progress: None,
        sysfs: Path = Path("/sys"),
        may_start: Callable[[str], Awaitable[bool]] = _always,
    ) -> None:
        """Each pass runs at least once, even past `seconds`. `may_start` is asked just before each context is made."""
        self._launcher, self._subjects, self._seconds, self._timeout = launcher, subjects, seconds, timeout
        self._on_progress, self._sysfs, self._may_start = on_progress, sysfs, may_start
        self.results = {subject.uuid: Measurements(subject.uuid) for subject in subjects}
        self._holdings: dict[str, OpenContext] = {}
        self._children: list[Child] = []
        self._hung: set[Child] = set()
        self._host_turn = asyncio.Lock()

    @property
    def pids(self) -> set[int]:
        """Of the children that still exist. After the run, those are stuck in the driver."""
        return {child.pid for child in self._children if not child.exited.done()}

    @property
    def holdings(self) -> dict[str, OpenContext]:
        pids = self.pids
        return {uuid: holding for uuid, holding in self._holdings.items() if holding.pid in pids}

    async def run(self) -> dict[str, Measurements]:
        end = time.monotonic() + self._seconds
        rounds = max(1, math.ceil(self._seconds / LONGEST_ROUND))
        try:
            for left in range(rounds, 0, -1):
                await self._round((end - time.monotonic()) / left)
        finally:
            await self._until_freed()
        return self.results

    async def _until_freed(self) -> None:
        """All have been killed by now. One that is only slow to die must not be taken for stuck."""
        deadline = time.monotonic() + min(self._timeout, _FREED_WITHIN)
        for child in self._children:
            if not (child.exited.done() or child in self._hung):
                await child.wait(timeout=max(0, deadline - time.monotonic()))

    async def _round(self, seconds: float) -> None:
        plan = Round(seconds, time.monotonic() + seconds - _WINDING_UP, len(self._possible_peers()))
        tasks = [asyncio.create_task(self._alone(subject, plan)) for subject in self._going()]
        if not tasks:
            return
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_EXCEPTION)
            for task in done:
                task.result()
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
        await self._between_peers(plan.end)

    def _going(self) -> list[DeviceUnderTest]:
        return [subject for subject in self._subjects if not self.results[subject.uuid].ended_early]

    def _possible_peers(self) -> list[DeviceUnderTest]:
        return [subject for subject in self._going() if not subject.uuid.startswith("MIG-")]

    def _update(self, uuid: str, **changes: Any) -> None:
        given = {name: value for name, value in changes.items() if value is not None}
        self.results[uuid] = replace(self.results[uuid], **given)

    def _report(self, uuid: str, stage: Stage, fraction: float) -> None:
        self._on_progress(Progress(uuid, stage, fraction))

    @contextlib.asynccontextmanager
    async def _child(self, subjects: Sequence[DeviceUnderTest], stage: Stage) -> AsyncIterator[StressChild]:
        for subject in subjects:
            self._report(subject.uuid, stage, 0.0)
        stress = StressChild(self._launcher, [subject.uuid for subject in subjects], self._timeout, stage)
        self._children = [*(child for child in self._children if not child.exited.done()), stress.child]
        try:
            await stress.started()
            yield stress
            self._unsteady(stress.child.pid)
            await stress.let_go()
        except NoAnswer as error:
            if error.failure.kind == "timeout":
                self._hung.add(stress.child)
            raise
        finally:
            self._unsteady(stress.child.pid)
            try:
                await stress.child.ended()
            except asyncio.CancelledError:  # whoever stops us counts on the GPU being free afterwards
                await stress.child.ended()
                raise

    def _unsteady(self, pid: int) -> None:
        for uuid, holding in self._holdings.items():
            if holding.pid == pid:
                self._holdings[uuid] = replace(holding, steady=False)

    async def _open(self, stress: StressChild, uuid: str, stage: Stage, command: Command, *arguments: object) -> Answer:
        if not await self._may_start(uuid):
            raise NoAnswer(PassFailure(stage, "ours", "it is no longer free to be tested"))
        self._holdings[uuid] = OpenContext(stress.child.pid)
        answer = await stress.ask(stage, command, *arguments)
        self._holdings[uuid] = OpenContext(stress.child.pid, answer.held, steady=True)
        return answer

    async def _alone(self, subject: DeviceUnderTest, plan: Round) -> None:
        uuid, began = subject.uuid, time.monotonic()
        try:
            async with self._child([subject], "start") as stress:
                move_near(stress.child.pid, subject.pci_address, self._sysfs)
                await self._open(stress, uuid, "start", "open", subject.memory_cap)
                plan.slowest_start = max(plan.slowest_start, time.monotonic() - began)
                left = plan.peers_begin - time.monotonic()
                if not await self._pass(stress, uuid, "memory", _MEMORY_SHARE * left, plan):
                    return
                turn = min(_LONGEST_TURN, _HOST_SHARE * plan.seconds / len(self._subjects))
                async with self._turn_with_host(turn):
                    if not await self._pass(stress, uuid, "host", turn, plan):
                        return
                await self._pass(stress, uuid, "compute", plan.peers_begin - time.monotonic(), plan)
        except NoAnswer as error:
            self._update(uuid, failure=error.failure)

    async def _pass(self, stress: StressChild, uuid: str, stage: OwnPass, seconds: float, plan: Round) -> bool:
        """Whether the subject goes on."""
        report = functools.partial(self._report, uuid, stage)
        report(0.0)
        answer = await stress.ask(stage, stage, seconds, due=plan.peers_begin, on_fraction=report)
        self._update(uuid, memory=answer.memory, to_gpu=answer.to_gpu, from_gpu=answer.from_gpu, compute=answer.compute)
        report(1.0)
        return not self.results[uuid].ended_early

    @contextlib.asynccontextmanager
    async def _turn_with_host(self, seconds: float) -> AsyncIterator[None]:
        """GPUs share PCIe switches and the host's memory, so they take turns. One that hangs loses its turn."""
        await self._host_turn.acquire()
        with contextlib.ExitStack() as turn:
            turn.callback(self._host_turn.release)
            turn.callback(asyncio.get_running_loop().call_later(seconds + _TURN_OVERRUN, turn.close).cancel)
            yield

    async def _between_peers(self, end: float) -> None:
        """A failure ends the child. The next goes on without the GPUs that were involved."""
        links = [
            (source.uuid, destination.uuid)
            for source, destination in itertools.permutations(self._possible_peers(), 2)
            if not self._link_went_wrong(source.uuid, destination.uuid)
        ]
        while links:
            involved = await self._try_links(links, end)
            links = [link for link in links if not involved.intersection(link)]

    async def _try_links(self, links: list[tuple[str, str]], end: float) -> set[str]:
        """Takes each link off the list as it begins. Returns the GPUs that were involved in a failure."""
        subjects = [subject for subject in self._subjects if any(subject.uuid in link for link in links)]
        uuids = [subject.uuid for subject in subjects]
        involved, link, total = uuids, None, len(links)
        try:
            async with self._child(subjects, "peers") as stress:
                for ordinal, subject in enumerate(subjects):
                    involved = [subject.uuid]
                    answer = await self._open(stress, subject.uuid, "peers", "open_peer", ordinal, subject.memory_cap)
                    if answer.bad_peer_buffer and (memory := self.results[subject.uuid].memory):
                        self._update(subject.uuid, memory=replace(memory, wrong=answer.bad_peer_buffer))
                        return {subject.uuid}
                while links:
                    seconds = (end - time.monotonic()) / (len(links) + 1)
                    source, destination = link = links.pop(0)
                    ends = uuids.index(source), uuids.index(destination)
                    answer = await stress.ask("peers", "link", *ends, seconds, due=time.monotonic() + seconds)
                    if answer.to_peer:
                        self._set_link(source, PeerLink(destination, answer.to_peer))
                    for uuid in uuids:
                        self._report(uuid, "peers", 1 - len(links) / total)
                involved, link = uuids, None
        except NoAnswer as error:
            if link:
                self._set_link(link[0], PeerLink(link[1], failure=error.failure))
                return set(link)
            for uuid in involved:
                self._update(uuid, failure=error.failure)
            return set(involved)
        return set()

    def _link_went_wrong(self, source: str, destination: str) -> bool:
        """Such a link is not tried again, or a later round could hide what was found."""
        known = (link for link in self.results[source].peers if link.destination == destination)
        return any(link.failure or (link.transfer and link.transfer.wrong) for link in known)

    def _set_link(self, source: str, new: PeerLink) -> None:
        links = {link.destination: link for link in (*self.results[source].peers, new)}
        self._update(source, peers=tuple(links.values()))
