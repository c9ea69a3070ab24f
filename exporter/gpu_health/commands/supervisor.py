"""Keeps the daemon running: sends notices to systemd, and in a container restarts the daemon when the runtime can't.

A runtime restarts a container only once all of its processes have ended, and a child that is stuck in the driver never
ends. If the daemon were the container's first process, its crash would silence the sickest node until a reboot.
So a small parent stays behind. It exits with the daemon, unless the daemon has left a child that can't be killed.
"""

from __future__ import annotations

import asyncio
import contextlib
import os
import signal
import socket
import sys
import time
from types import FrameType

from gpu_health.children import channel


def notify(state: str) -> None:
    """Sends a notice to systemd, or to the parent in a container. It does nothing if NOTIFY_SOCKET is not set."""
    if not (address := os.environ.get("NOTIFY_SOCKET")):
        return
    with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
        sender.setblocking(False)
        sender.sendto(state.encode(), "\0" + address[1:] if address.startswith("@") else address)


async def feed_watchdog() -> None:
    """From the main loop, so that it starves if that stops turning. A sick GPU is no reason to restart."""
    microseconds = os.environ.get("WATCHDOG_USEC", "")
    for_us = os.environ.get("WATCHDOG_PID", str(os.getpid())) == str(os.getpid())
    if not (for_us and microseconds.isdecimal() and int(microseconds)):
        await asyncio.Future()
    while True:
        notify("WATCHDOG=1")
        await asyncio.sleep(int(microseconds) / 1e6 / 3)


# Both are counted in ticks, so that the time in which the container was frozen doesn't count.
_TICK = 1.0
WATCHDOG = 45  # shorter than the minute for which the chart's liveness probe must fail
_CHILDREN_END_WITHIN = 3
_PASSED_ON = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


def become_supervised() -> None:
    """Returns in a new process, which is to be the daemon. Call it before any thread is started."""
    supervisor = _Supervisor()
    while pid := supervisor.fork():
        status = supervisor.wait_for(pid)
        if supervisor.is_stopping or not _has_stuck_children():
            sys.exit(status)
        _say(f"the daemon ended with status {status}, and a child of it is stuck in the driver; starting it again")


class _Supervisor:
    """The daemon feeds this watchdog in the same way as it feeds systemd's."""

    def __init__(self) -> None:
        self.is_stopping = False
        self._daemon: int | None = None
        self._notices = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._notices.bind("")  # the kernel picks a free abstract name
        self._notices.settimeout(_TICK)
        channel.adopt_orphans()
        self._handlers = {number: signal.signal(number, self._pass_on) for number in _PASSED_ON}
        self._handlers[signal.SIGCHLD] = signal.signal(signal.SIGCHLD, self._wake_up)

    def fork(self) -> int:
        """The daemon's pid, or 0 in the daemon."""
        own_pid = os.getpid()
        signal.pthread_sigmask(signal.SIG_BLOCK, self._handlers)  # until each process has its own handlers
        if self.is_stopping:  # the request came while there was no daemon to pass it to
            sys.exit(0)
        if pid := os.fork():
            self._daemon = pid
        else:
            channel.die_with(own_pid)
            address = self._notices.getsockname()[1:].decode()
            os.environ.update(NOTIFY_SOCKET=f"@{address}", WATCHDOG_USEC=str(round(WATCHDOG * _TICK * 1e6)))
            os.environ.pop("WATCHDOG_PID", None)
            self._notices.close()
            for number, handler in self._handlers.items():
                signal.signal(number, handler)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, self._handlers)
        return pid

    def wait_for(self, pid: int) -> int:
        """The daemon's exit status, as a shell gives it."""
        silent_for = 0
        while (status := _reap().get(pid)) is None:
            try:
                if notice := self._notices.recv(256).decode(errors="replace"):
                    notify(notice)  # for a container that systemd runs
                    silent_for = 0
            except TimeoutError:
                silent_for += 1
            if silent_for == WATCHDOG:
                _say("the daemon's main loop has stopped; killing the daemon")
                os.kill(pid, signal.SIGKILL)
        self._daemon = None
        code = os.waitstatus_to_exitcode(status)
        return code if code >= 0 else 128 - code

    def _pass_on(self, number: int, _: FrameType | None) -> None:
        self.is_stopping |= number != signal.SIGHUP
        if self._daemon:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._daemon, number)

    def _wake_up(self, *_: object) -> None:
        with contextlib.suppress(OSError):
            self._notices.sendto(b"", socket.MSG_DONTWAIT, self._notices.getsockname())


def _reap() -> dict[int, int]:
    """The wait status of each child that has ended, by its pid."""
    ended = {}
    with contextlib.suppress(ChildProcessError):
        while (found := os.waitpid(-1, os.WNOHANG))[0]:
            ended[found[0]] = found[1]
    return ended


def _has_stuck_children() -> bool:
    """The daemon's children are killed when it ends, and are then ours to wait for."""
    for _ in range(10 * _CHILDREN_END_WITHIN):
        _reap()
        try:
            os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        except ChildProcessError:
            return False
        time.sleep(_TICK / 10)
    return True


def _say(text: str) -> None:
    with contextlib.suppress(OSError):
        print(f"gpu-health-exporter: {text}", file=sys.stderr, flush=True)
