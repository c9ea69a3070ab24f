"""Keeps the daemon running. It sends notices to systemd, and restarts the daemon inside a container when needed.

A container runtime restarts a container only after all of its processes have ended, and a child that is stuck in the
driver never ends. If the daemon were the container's first process and crashed, a node with a hung driver would report
nothing until a reboot.

So a small parent process, the supervisor, starts the daemon. The supervisor normally exits when the daemon does. If the
daemon has left a child that can't be killed, the supervisor starts the daemon again instead.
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

# The length of one wait, in seconds. The two time limits below count such waits and do not read a clock, so time
# during which the container was frozen does not count.
_TICK = 1.0
# A daemon that sends no notice for this long is killed. The Helm chart's liveness probe waits longer: one minute.
WATCHDOG = 45
_CHILDREN_END_WITHIN = 3
_PASSED_ON = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


def notify(state: str) -> None:
    """Sends a notice to systemd, or to the parent in a container. It does nothing if NOTIFY_SOCKET is not set."""
    if not (address := os.environ.get("NOTIFY_SOCKET")):
        return
    with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
        sender.setblocking(False)
        sender.sendto(state.encode(), "\0" + address[1:] if address.startswith("@") else address)


async def feed_watchdog() -> None:
    """Sends regular watchdog notices, if systemd or the supervisor has asked for them.

    This runs on the main loop, so the notices stop if the loop hangs. They do not depend on the GPUs' health, because a
    bad GPU is no reason to restart the daemon.
    """
    microseconds = os.environ.get("WATCHDOG_USEC", "")
    is_for_this_process = os.environ.get("WATCHDOG_PID", str(os.getpid())) == str(os.getpid())
    if not (is_for_this_process and microseconds.isdecimal() and int(microseconds)):
        await asyncio.Future()
    while True:
        notify("WATCHDOG=1")
        await asyncio.sleep(int(microseconds) / 1e6 / 3)


def become_supervised() -> None:
    """Forks, and returns only in the child, which becomes the daemon. The parent stays as the supervisor.

    Call this function before any thread is started.
    """
    supervisor = _Supervisor()
    while pid := supervisor.fork():
        status = supervisor.wait_for(pid)
        if supervisor.is_stopping or not _has_stuck_children():
            sys.exit(status)
        _print_notice(
            f"the daemon ended with status {status}, and left a child stuck in the driver; starting the daemon again"
        )


class _Supervisor:
    """The daemon's parent process in a container. It receives the same watchdog notices as systemd would."""

    def __init__(self) -> None:
        self.is_stopping = False
        self._daemon: int | None = None
        self._notices = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._notices.bind("")  # The kernel picks a free abstract socket name.
        self._notices.settimeout(_TICK)
        channel.adopt_orphans()
        self._handlers = {number: signal.signal(number, self._pass_on) for number in _PASSED_ON}
        self._handlers[signal.SIGCHLD] = signal.signal(signal.SIGCHLD, self._wake_up)

    def fork(self) -> int:
        """Forks the daemon. Returns the daemon's pid in the supervisor, and 0 in the daemon."""
        own_pid = os.getpid()
        # Block signals until each process has its own handlers.
        signal.pthread_sigmask(signal.SIG_BLOCK, self._handlers)
        if self.is_stopping:  # A stop signal arrived while there was no daemon to pass it to.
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
        """Waits for the daemon to end, and returns its exit status as a shell would.

        The daemon is killed if its watchdog notices stop.
        """
        silent_for = 0
        while (status := _reap().get(pid)) is None:
            try:
                if notice := self._notices.recv(256).decode(errors="replace"):
                    notify(notice)  # Pass the notice on, in case systemd runs the container.
                    silent_for = 0
            except TimeoutError:
                silent_for += 1
            if silent_for == WATCHDOG:
                _print_notice("the daemon's main loop has stopped; killing the daemon")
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
    """Collects the children that have ended, and returns their wait statuses by pid."""
    ended = {}
    with contextlib.suppress(ChildProcessError):
        while (found := os.waitpid(-1, os.WNOHANG))[0]:
            ended[found[0]] = found[1]
    return ended


def _has_stuck_children() -> bool:
    """Says whether a child of the ended daemon is still alive after a short wait.

    The daemon's children are killed when the daemon ends, and they become children of the supervisor.
    """
    for _ in range(10 * _CHILDREN_END_WITHIN):
        _reap()
        try:
            os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        except ChildProcessError:
            return False
        time.sleep(_TICK / 10)
    return True


def _print_notice(text: str) -> None:
    with contextlib.suppress(OSError):
        print(f"gpu-health-exporter: {text}", file=sys.stderr, flush=True)
