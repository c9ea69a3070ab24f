"""The upsets: troubles that the soak causes for the exporter itself during a fault. No upset may change a verdict."""

import contextlib
import os
import resource
import signal
import socket
import time
from collections.abc import Callable
from typing import NamedTuple

from tests.support import processes
from tests.support.daemon_process import until
from tools.bench.soak import requests
from tools.bench.soak.program import CLOCK, CLOCK_FILE
from tools.bench.soak.stage import Stage

_HARMLESS_XIDS = (13, 31, 43, 45, 63, 94)
_HOUR, _YEAR = 3600, 365 * 86400
_CHATTER = ["eth0: link is not ready"] * 5000
_FILE_SIZE_LIMITS = resource.getrlimit(resource.RLIMIT_FSIZE)
_REQUEST = b"GET /metrics HTTP/1.1\r\nHost: soak\r\n\r\n"


class Upset(NamedTuple):
    """One kind of trouble for the exporter, such as a killed process or a full disk."""

    name: str
    # This causes the upset. If it missed the right moment, it returns a name for what happened instead.
    cause: Callable[[Stage], str | None]
    kills: str = ""  # the process that dies of the upset


def _harmless_xid(stage: Stage, times: int = 1) -> None:
    stage.xid(stage.random.randrange(len(stage.addresses)), stage.random.choice(_HARMLESS_XIDS), times)


def _signal(role: str, number: signal.Signals) -> Callable[[Stage], str | None]:
    def cause(stage: Stage) -> str | None:
        try:
            pid = until(lambda: stage.child(role), role, within=7, every=0.01)
            os.kill(pid, number)
        except (TimeoutError, ProcessLookupError):  # No probe runs while the driver is down.
            return f"(no {role} to send {number.name} to)"
        stage.wait(lambda: pid not in processes.children(stage.daemon.pid), f"the {role} to be reaped")
        return None

    return cause


def _kill_in_mid_write(stage: Stage) -> str | None:
    draft = stage.node.folder / "state" / stage.random.choice((".state.json.draft", "history.db-journal"))
    slot = stage.random.randrange(len(stage.addresses))
    stage.xid(slot, _HARMLESS_XIDS[0])
    stage.wait_for_truth()  # The daemon has now shown a count, which the next daemon must keep.
    for _ in range(30):  # Each Xid makes the daemon write its files.
        stage.xid(slot, _HARMLESS_XIDS[0])
        deadline = time.monotonic() + 0.1
        while not (writing := draft.exists()) and time.monotonic() < deadline:
            pass
        if writing:
            break
    children = stage.kill()
    caught = draft.exists()
    stage.wait(lambda: not any(map(processes.alive, children)), "the children to die with the daemon")
    stage.restart()
    return None if caught else "kill -9 of the daemon between writes"


def _can_save(stage: Stage) -> bool:
    return bool(stage.page.total("gpu_exporter_source_up", source="state"))


def _fill_disk(stage: Stage) -> None:
    """Simulates a full disk with a file size limit of 0, which makes every write fail and needs no root."""
    stage.wait(lambda: _can_save(stage), "the state file to be written")
    resource.prlimit(stage.daemon.pid, resource.RLIMIT_FSIZE, (0, _FILE_SIZE_LIMITS[1]))
    stage.node.log(*_CHATTER)
    _harmless_xid(stage)
    stage.wait(lambda: not _can_save(stage), "the full disk to be reported")


def _fill_disk_and_free_it(stage: Stage) -> None:
    _fill_disk(stage)
    resource.prlimit(stage.daemon.pid, resource.RLIMIT_FSIZE, _FILE_SIZE_LIMITS)
    stage.wait(lambda: _can_save(stage), "the state file to be written again")


def _fill_disk_and_kill(stage: Stage) -> None:
    """Kills the daemon while it can't save, so that the next daemon must find the last Xid in the kernel log."""
    _fill_disk(stage)
    stage.wait_for_truth()
    stage.kill()
    stage.restart()


def _overrun_kernel_log(stage: Stage) -> None:
    def lost() -> float:
        return stage.page.total("gpu_exporter_kmsg_lost_records_total")

    # The daemon notices lost records only after it has read one record, so log some records first.
    stage.node.log(*_CHATTER)
    before, overwritten = lost(), stage.random.randint(1, 5000)
    stage.node.sequence += overwritten
    _harmless_xid(stage)
    stage.wait(lambda: lost() == before + overwritten, f"{overwritten} lost records to be counted")


def _xid_storm(stage: Stage) -> None:
    for _ in range(20):
        _harmless_xid(stage, stage.random.randint(1, 100))
        time.sleep(0.02)


def _jump_clock(stage: Stage) -> None:
    with (stage.node.folder / CLOCK_FILE).open("r+b", buffering=0) as file:
        shifts = {0, _HOUR, -_HOUR, _YEAR, -_YEAR} - {CLOCK.unpack(file.read())[0]}
        shift = stage.random.choice(sorted(shifts))
        os.pwrite(file.fileno(), CLOCK.pack(shift), 0)
    stage.wait(lambda: abs(stage.page.made_at - time.time() - shift) < _HOUR / 2, "timestamps to follow")


def _connect(stage: Stage, data: bytes) -> socket.socket:
    with stage.connecting:
        client = socket.create_connection(("127.0.0.1", stage.daemon.port), stage.patience)
    with contextlib.suppress(ConnectionError):  # The daemon may have dropped this client already.
        client.sendall(data)
    return client


def _stall_clients(stage: Stage) -> None:
    # Clients send nothing, send half a request, or never read their answers.
    openings = (b"", _REQUEST[:20], _REQUEST * 4)
    with contextlib.ExitStack() as clients:
        for _ in range(300):
            clients.enter_context(_connect(stage, stage.random.choice(openings)))
        enough = stage.scrapes + 3
        stage.wait(lambda: stage.scrapes >= enough, "scrapes among stalled clients")


def _flood(stage: Stage) -> None:
    requests = (
        _REQUEST,
        _REQUEST.replace(b"metrics", b""),
        b"\x16\x03\x01\xff\r\n\r\n",
        b"GET /" + b"a" * 20000,
    )
    for _ in range(20):
        with contextlib.ExitStack() as clients:
            for _ in range(50):
                last = clients.enter_context(_connect(stage, stage.random.choice(requests)))
            with contextlib.suppress(ConnectionError):
                last.recv(1)


UPSETS = (
    Upset("the worker is killed", _signal("worker", signal.SIGKILL), kills="worker"),
    Upset("the worker is stopped", _signal("worker", signal.SIGSTOP), kills="worker"),
    Upset("a probe is killed", _signal("probe", signal.SIGKILL)),
    Upset("a probe is stopped", _signal("probe", signal.SIGSTOP)),
    Upset("kill -9 of the daemon in mid-write", _kill_in_mid_write, kills="daemon"),
    Upset("the disk is full", _fill_disk_and_free_it),
    Upset("kill -9 of the daemon on a full disk", _fill_disk_and_kill, kills="daemon"),
    Upset("the kernel log overruns", _overrun_kernel_log),
    Upset("an Xid storm", _xid_storm),
    Upset("every GPU is probed on demand", requests.probe_every_gpu),
    Upset("a Prolog reserves a GPU", requests.start_a_job),
    Upset("a probe's caller hangs up", requests.hang_up_on_a_probe),
    Upset("the state folder is removed", requests.remove_the_state_folder),
    Upset("the daemon is stopped and continued", requests.stop_and_continue),
    Upset("the clock jumps", _jump_clock),
    Upset("300 clients stall", _stall_clients),
    Upset("1000 clients flood", _flood),
)
