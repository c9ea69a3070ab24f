"""Runs the passes of `qualify` on several GPUs at once, and collects what they measure.

In each round, every device has its own child process, so that a hang or a crash affects only that device. When those
children have ended, one more child tests the links between the GPUs that have not failed. So no GPU ever has two
contexts, which exclusive mode would forbid.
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
# A child sends its progress five times a second. So once a pass is overdue, the child counts as hung after a shorter
# silence: this share of the timeout, but at least this many seconds.
_OVERDUE_SHARE, _OVERDUE_AT_LEAST = 0.2, 5.0
LONGEST_ROUND = 600.0  # seconds
# These are shares of a round's time. The compute pass gets the time that is left.
_MEMORY_SHARE, _HOST_SHARE, _MOST_FOR_PEERS = 0.25, 0.1, 1 / 3
_LONGEST_TURN = 0.5  # seconds of host transfers; a GPU rests while it waits for its turn
# The peer child gets at least _PEERS_START seconds for cuInit. Each GPU adds _PEERS_EACH seconds, to free its
# memory, to create another context and to test its links.
_PEERS_START, _PEERS_EACH = 3.0, 1.5
_WINDING_UP = 0.5  # seconds for a child to end
# The longest wait for killed children: the driver frees the memory of one process at a time, and no signal makes it
# faster.
_FREED_WITHIN = 15.0
_TURN_OVERRUN = 3.0  # seconds that a GPU may overrun its turn before the next GPU starts


class NoAnswer(Exception):
    """A child failed, hung or died before it answered. `failure` says how."""

    def __init__(self, failure: PassFailure) -> None:
        self.failure = failure


@dataclass
class Round:
    """The timetable of one round, in which every pass runs once."""

    seconds: float
    end: float  # by the monotonic clock
    peers: int  # the number of GPUs that take part in the peer transfers
    # Seconds that the slowest child took to start; the peer child is expected to need as long.
    slowest_start: float = 0.0

    @property
    def peers_begin(self) -> float:
        """Returns the time by which the single-GPU passes must end, to leave enough time for the peer transfers."""
        needed = max(_PEERS_START, self.slowest_start) + _PEERS_EACH * self.peers if self.peers > 1 else 0
        return self.end - min(needed, _MOST_FOR_PEERS * self.seconds)


def patience(timeout: float, time_left: float) -> float:
    """Returns for how many seconds a child may be silent before it counts as hung."""
    return min(timeout, max(time_left, _OVERDUE_SHARE * timeout, _OVERDUE_AT_LEAST))


class StressChild:
    """The connection to one child process that runs the passes.

    Call `started` first and then `ask`. At the end, always await `ended` on the attribute `child`. The child can't be
    used after a method has raised NoAnswer.
    """

    def __init__(self, launcher: Launcher, uuids: Sequence[str], timeout: float, stage: Stage) -> None:
        """Starts the child. CUDA numbers the devices in the order of `uuids`.

        A child that is silent for `timeout` seconds counts as hung.
        """
        self._timeout, self._stage = timeout, stage
        self._has_sent_message = False
        self._outcome: Answer | PassFailure | None = None
        self._on_fraction: Callable[[float], None] | None = None
        self._message_arrived: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        environment = {**pinned_environment(",".join(uuids)), **launcher.environment}
        try:
            self.child = Child(launcher.stress, [str(len(uuids))], environment, self._on_message)
        except OSError as error:
            raise NoAnswer(PassFailure(stage, "ours", f"Python can't be started: {error}")) from None
        _DECODER.prepare()

    async def started(self) -> None:
        """Waits until the child's call of cuInit has returned."""
        await self._answer(math.inf)

    async def ask(
        self,
        stage: Stage,
        command: Command,
        *arguments: object,
        due: float = math.inf,
        on_fraction: Callable[[float], None] | None = None,
    ) -> Answer:
        """Sends a command and returns the child's answer. Raises NoAnswer if there is none.

        `due` is the time, by the monotonic clock, after which waiting delays the whole run.
        """
        self._stage, self._on_fraction = stage, on_fraction
        self.child.send(json.dumps([command, *arguments]))
        return await self._answer(due)

    async def end_and_wait(self) -> None:
        """Ends the child and waits for its exit.

        The driver takes a while to free a large memory, and the next child must have the GPU to itself.
        """
        self.child.end()
        await self.child.wait(timeout=self._timeout)
        if not self.child.exited.done():
            raise NoAnswer(PassFailure(self._stage, "timeout", f"the child did not exit in {self._timeout:g} s"))

    async def _answer(self, due: float) -> Answer:
        while self._outcome is None:
            self._message_arrived = asyncio.get_running_loop().create_future()
            longest = patience(self._timeout, due - time.monotonic())
            await self.child.wait(self._message_arrived, timeout=longest)
            if not self._message_arrived.done():
                raise NoAnswer(PassFailure(self._stage, *self._why_silent(longest)))
        outcome, self._outcome = self._outcome, None
        if isinstance(outcome, PassFailure):
            raise NoAnswer(outcome)
        return outcome

    def _why_silent(self, seconds: float) -> tuple[FailureKind, str]:
        if not self.child.exited.done():
            if self._has_sent_message:
                return "timeout", f"no answer for {round(seconds, 1):g} s"
            return "ours", "Python did not start in time"
        status = self.child.exited.result()
        if was_killed(status):
            return "killed", describe_exit(status)
        if self._has_sent_message and status < 0:
            return "crash", describe_exit(status)
        return "ours", ": ".join([describe_exit(status), *map(printable, list(self.child.stderr_tail)[-1:])])

    def _on_message(self, line: bytes) -> None:
        self._has_sent_message = True
        message = _DECODER.decode(line)
        if isinstance(message, Malformed):
            # No other answer will follow, and the silence must not be taken for a hang.
            if message.kind in ("answered", "failed"):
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
        if not self._message_arrived.done():
            self._message_arrived.set_result(None)


async def _always(uuid: str) -> bool:
    return True


class StressRun:
    """One run of all passes on a set of devices.

    Cancel `run` to stop it. `results`, `open_contexts` and `pids` can be read during the run and afterwards.
    """

    def __init__(
        self,
        launcher: Launcher,
        devices: Sequence[DeviceUnderTest],
        seconds: float,
        timeout: float,
        on_progress: Callable[[Progress], None] = lambda progress: None,
        sysfs: Path = Path("/sys"),
        may_start: Callable[[str], Awaitable[bool]] = _always,
    ) -> None:
        """Prepares a run that lasts `seconds`, or longer if each pass needs that to run once.

        `may_start` is called just before each context is created, and can forbid it.
        """
        self._launcher, self._devices, self._seconds, self._timeout = launcher, devices, seconds, timeout
        self._on_progress, self._sysfs, self._may_start = on_progress, sysfs, may_start
        self.results = {device.uuid: Measurements(device.uuid) for device in devices}
        self._open_contexts: dict[str, OpenContext] = {}
        self._children: list[Child] = []
        self._hung: set[Child] = set()
        self._host_turn = asyncio.Lock()

    @property
    def pids(self) -> set[int]:
        """Returns the pids of the children that still exist. After the run, these are stuck in the driver."""
        return {child.pid for child in self._children if not child.exited.done()}

    @property
    def open_contexts(self) -> dict[str, OpenContext]:
        """Returns the contexts of the children that still exist, by the UUID of the device."""
        pids = self.pids
        return {uuid: context for uuid, context in self._open_contexts.items() if context.pid in pids}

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
        """Waits for the killed children to exit, so that a child that is only slow to die is not reported as stuck."""
        deadline = time.monotonic() + min(self._timeout, _FREED_WITHIN)
        for child in self._children:
            if not (child.exited.done() or child in self._hung):
                await child.wait(timeout=max(0, deadline - time.monotonic()))

    async def _round(self, seconds: float) -> None:
        plan = Round(seconds, time.monotonic() + seconds - _WINDING_UP, len(self._possible_peers()))
        tasks = [asyncio.create_task(self._test_alone(device, plan)) for device in self._still_running()]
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

    def _still_running(self) -> list[DeviceUnderTest]:
        return [device for device in self._devices if not self.results[device.uuid].ended_early]

    def _possible_peers(self) -> list[DeviceUnderTest]:
        return [device for device in self._still_running() if not device.uuid.startswith("MIG-")]

    def _update(self, uuid: str, **changes: Any) -> None:
        given = {name: value for name, value in changes.items() if value is not None}
        self.results[uuid] = replace(self.results[uuid], **given)

    def _report(self, uuid: str, stage: Stage, fraction: float) -> None:
        self._on_progress(Progress(uuid, stage, fraction))

    @contextlib.asynccontextmanager
    async def _child(self, devices: Sequence[DeviceUnderTest], stage: Stage) -> AsyncIterator[StressChild]:
        for device in devices:
            self._report(device.uuid, stage, 0.0)
        stress = StressChild(self._launcher, [device.uuid for device in devices], self._timeout, stage)
        self._children = [*(child for child in self._children if not child.exited.done()), stress.child]
        try:
            await stress.started()
            yield stress
            self._mark_unsteady(stress.child.pid)
            await stress.end_and_wait()
        except NoAnswer as error:
            if error.failure.kind == "timeout":
                self._hung.add(stress.child)
            raise
        finally:
            self._mark_unsteady(stress.child.pid)
            try:
                await stress.child.ended()
            # The caller that cancels the run expects the GPU to be free afterwards.
            except asyncio.CancelledError:
                await stress.child.ended()
                raise

    def _mark_unsteady(self, pid: int) -> None:
        for uuid, context in self._open_contexts.items():
            if context.pid == pid:
                self._open_contexts[uuid] = replace(context, steady=False)

    async def _open(self, stress: StressChild, uuid: str, stage: Stage, command: Command, *arguments: object) -> Answer:
        if not await self._may_start(uuid):
            raise NoAnswer(PassFailure(stage, "ours", "the GPU is no longer free to be tested"))
        self._open_contexts[uuid] = OpenContext(stress.child.pid)
        answer = await stress.ask(stage, command, *arguments)
        self._open_contexts[uuid] = OpenContext(stress.child.pid, answer.held, steady=True)
        return answer

    async def _test_alone(self, device: DeviceUnderTest, plan: Round) -> None:
        uuid, began = device.uuid, time.monotonic()
        try:
            async with self._child([device], "start") as stress:
                move_near(stress.child.pid, device.pci_address, self._sysfs)
                await self._open(stress, uuid, "start", "open", device.memory_cap)
                plan.slowest_start = max(plan.slowest_start, time.monotonic() - began)
                left = plan.peers_begin - time.monotonic()
                if not await self._pass(stress, uuid, "memory", _MEMORY_SHARE * left, plan):
                    return
                turn = min(_LONGEST_TURN, _HOST_SHARE * plan.seconds / len(self._devices))
                async with self._turn_with_host(turn):
                    if not await self._pass(stress, uuid, "host", turn, plan):
                        return
                await self._pass(stress, uuid, "compute", plan.peers_begin - time.monotonic(), plan)
        except NoAnswer as error:
            self._update(uuid, failure=error.failure)

    async def _pass(self, stress: StressChild, uuid: str, stage: OwnPass, seconds: float, plan: Round) -> bool:
        """Runs one pass on one device. Returns whether the device goes on to the next pass."""
        report = functools.partial(self._report, uuid, stage)
        report(0.0)
        answer = await stress.ask(stage, stage, seconds, due=plan.peers_begin, on_fraction=report)
        self._update(uuid, memory=answer.memory, to_gpu=answer.to_gpu, from_gpu=answer.from_gpu, compute=answer.compute)
        report(1.0)
        return not self.results[uuid].ended_early

    @contextlib.asynccontextmanager
    async def _turn_with_host(self, seconds: float) -> AsyncIterator[None]:
        """Waits for this GPU's turn to copy to and from the host. A GPU that hangs loses its turn.

        GPUs take turns because they share PCIe switches and the host's memory.
        """
        await self._host_turn.acquire()
        with contextlib.ExitStack() as turn:
            turn.callback(self._host_turn.release)
            turn.callback(asyncio.get_running_loop().call_later(seconds + _TURN_OVERRUN, turn.close).cancel)
            yield

    async def _between_peers(self, end: float) -> None:
        """Tests the links between the GPUs.

        A failure ends the child. A new child then continues without the GPUs that were involved.
        """
        links = [
            (source.uuid, destination.uuid)
            for source, destination in itertools.permutations(self._possible_peers(), 2)
            if not self._link_went_wrong(source.uuid, destination.uuid)
        ]
        while links:
            involved = await self._try_links(links, end)
            links = [link for link in links if not involved.intersection(link)]

    async def _try_links(self, links: list[tuple[str, str]], end: float) -> set[str]:
        """Tests links in one child, and returns the GPUs that were involved in a failure.

        Each link is removed from `links` when its test begins.
        """
        devices = [device for device in self._devices if any(device.uuid in link for link in links)]
        uuids = [device.uuid for device in devices]
        involved, link, total = uuids, None, len(links)
        try:
            async with self._child(devices, "peers") as stress:
                for ordinal, device in enumerate(devices):
                    involved = [device.uuid]
                    answer = await self._open(stress, device.uuid, "peers", "open_peer", ordinal, device.memory_cap)
                    if answer.bad_peer_buffer and (memory := self.results[device.uuid].memory):
                        self._update(device.uuid, memory=replace(memory, wrong=answer.bad_peer_buffer))
                        return {device.uuid}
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
        """Says whether the link has already failed.

        Such a link is not tested again, because a later result could hide the failure.
        """
        known = (link for link in self.results[source].peers if link.destination == destination)
        return any(link.failure or (link.transfer and link.transfer.wrong) for link in known)

    def _set_link(self, source: str, new: PeerLink) -> None:
        links = {link.destination: link for link in (*self.results[source].peers, new)}
        self._update(source, peers=tuple(links.values()))
