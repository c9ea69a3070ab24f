"""`pause`: makes the daemon let go of the driver, for a time or while a command runs."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from gpu_health.children.launcher import Launcher
from gpu_health.client import control
from gpu_health.common.errors import BadSetting, UserError
from gpu_health.common.text import duration, listed, printable
from gpu_health.config import loading
from gpu_health.config.arguments import Parser, checked
from gpu_health.config.values import parse_timeout
from gpu_health.sources import stuck_processes
from gpu_health.state import pauses, qualify_runs
from gpu_health.state.folder import StateFolder

DEFAULT = 600.0
_OTHERS_LET_GO_WITHIN = 5.0
_QUALIFY_ENDS_WITHIN = 10.0


def run(argv: list[str], launcher: Launcher) -> int:
    parser = Parser(
        "pause",
        usage="[flags] [-- COMMAND]",
        epilog="With a command, the pause lasts while it runs. A qualify is ended first.\n"
        "Exit status: 0, or the command's; 1 if the driver is still held, and then the command is not run.",
    )
    parser.add_argument("--for", dest="seconds", type=checked(parse_timeout), metavar="DURATION",
                        help="For how long at most. Default without a command: 10m.")  # fmt: skip
    parser.add_argument("--probes", action="store_true", help="Stop only the probes, and change no state.")
    parser.add_gpus("With --probes: only these GPUs' probes.", instances=True)
    loading.add_flags(parser, shown=False)
    split = argv.index("--") if "--" in argv else len(argv)
    arguments = parser.parse_args(argv[:split])
    settings = loading.load(arguments)
    folder = control.daemon_folder(settings)
    command = argv[split + 1 :]
    if "--" in argv and not command:
        raise BadSetting("expected a command after --")

    if arguments.gpus and not arguments.probes:
        raise BadSetting("--gpus needs --probes: the driver can only be let go of as a whole")
    seconds = arguments.seconds or (None if command else DEFAULT)
    with control.plain_errors(folder):
        pause = pauses.add(folder, arguments.probes, seconds, bool(command), arguments.gpus)
    stays = False
    try:
        running = _let_go(folder, arguments.probes, arguments.gpus)
        if not arguments.probes:
            _wait_for_dying_children(settings.path_procfs, folder)
        if command:
            return _run(command)
        stays = True
        if running:
            what = "Probes are paused" if arguments.probes else "The daemon has let go of the driver"
            print(f"{what} for {duration(seconds or 0)}.")
        return 0
    finally:
        if not stays:
            with contextlib.suppress(OSError):
                pause.unlink()  # the daemon watches its pauses, so it need not be told


def _let_go(folder: StateFolder, probes_only: bool, gpus: list[str]) -> bool:
    """Returns whether there is a daemon."""
    answer = control.ask(folder, {"do": "heed_pauses", "gpus": gpus})
    if answer is None:
        _say(f"No daemon uses {printable(folder.path, 4096)}; one that starts there will obey this pause.")
    elif answer["held_by"]:
        raise _stuck(answer["held_by"])
    # Prologs pause probes, and one job's prolog must not end the qualify that another job runs.
    if held_by := qualify_runs.end(folder, gpus, "a pause", time.monotonic() + _QUALIFY_ENDS_WITHIN, probes_only):
        raise UserError(f"the driver is still held, by a qualify that doesn't end: pid {listed(held_by)}")
    deadline = time.monotonic() + _OTHERS_LET_GO_WITHIN
    while folder.is_announced("context" if probes_only else "driver"):
        if time.monotonic() > deadline and gpus:  # a context that stays is on a GPU that we didn't name
            break
        if time.monotonic() > deadline:
            raise UserError(
                "the driver is still held, by a second daemon, a `check` or a `qualify` that doesn't let go"
            )
        time.sleep(0.02)
    return answer is not None


def _wait_for_dying_children(procfs: Path, folder: StateFolder) -> None:
    """An earlier daemon or command may have left a child in the driver, of which no running process knows."""
    deadline = time.monotonic() + _OTHERS_LET_GO_WITHIN
    while dying := stuck_processes.find(procfs, folder.owner()):
        if time.monotonic() > deadline:
            raise _stuck([process.pid for process in dying])
        time.sleep(0.1)


def _say(text: str) -> None:
    print(text, file=sys.stderr)  # standard output is the paused command's


def _stuck(pids: list[int]) -> UserError:
    return UserError(f"the driver is still held: pid {listed(pids)} is stuck in it, which takes a reboot")


def _run(command: list[str]) -> int:
    try:
        child = subprocess.Popen(command, close_fds=False)
    except OSError as error:
        _say(f"{printable(command[0])}: {error.strerror}")
        return 127 if isinstance(error, FileNotFoundError) else 126  # as a shell does

    def pass_on(number: int, _: object) -> None:
        if number != signal.SIGINT or not _in_foreground():  # a terminal's Ctrl-C has reached it already
            child.send_signal(number)

    # The pause must last until the command has really ended.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT):
        signal.signal(number, pass_on)
    status = child.wait()
    return status if status >= 0 else 128 - status


def _in_foreground() -> bool:
    try:
        return os.tcgetpgrp(0) == os.getpgrp()
    except OSError:
        return False
