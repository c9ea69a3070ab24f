"""The `pause` command, which makes the daemon release the driver for a given time or while a command runs."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from gpu_health.children.channel import PROBE_NAME
from gpu_health.children.launcher import Launcher
from gpu_health.client import control
from gpu_health.common.errors import BadSetting, UserError
from gpu_health.common.text import duration, listed, printable
from gpu_health.config import loading
from gpu_health.config.arguments import COMMANDS, Parser, checked
from gpu_health.config.values import parse_timeout
from gpu_health.sources import driver_holders, stuck_processes
from gpu_health.sources.driver_holders import DriverHolder
from gpu_health.sources.owners import UserNames
from gpu_health.state import pauses, qualify_runs
from gpu_health.state.folder import Holding, StateFolder
from gpu_health.state.socket_client import PausesChanged

DEFAULT_DURATION = 600.0  # seconds
_RELEASE_TIMEOUT = 5.0
# The seconds in which a running command notices a new pause. Until then, it may still start a child.
_NOTICED_WITHIN = 2.0
_QUALIFY_ENDS_WITHIN = 10.0


def run(argv: list[str], launcher: Launcher) -> int:
    parser = Parser(
        "pause",
        usage="[flags] [-- COMMAND]",
        epilog="With -- COMMAND, the pause lasts until COMMAND ends. A running qualify is stopped first.\n"
        "Exit status: 0 on success, or the exit status of COMMAND; 1 if the driver is still held (COMMAND is not run).",
    )
    parser.add_argument("--for", dest="seconds", type=checked(parse_timeout), metavar="DURATION",
                        help="The longest time to pause. Default without COMMAND: 10m.")  # fmt: skip
    parser.add_argument("--probes", action="store_true", help="Pause only the probes. No GPU's state changes.")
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
        raise BadSetting("--gpus needs --probes, because the driver can only be released for all GPUs at once")
    seconds = arguments.seconds or (None if command else DEFAULT_DURATION)
    with control.plain_errors(folder):
        pause = pauses.add(folder, arguments.probes, seconds, bool(command), arguments.gpus)
    keep_pause = False
    try:
        has_daemon = _release_driver(folder, pause, arguments.probes, arguments.gpus)
        if not arguments.probes:
            _wait_for_dying_children(settings.path_procfs, folder)
        if command:
            return _run_command(command)
        keep_pause = True
        if has_daemon:
            what = "Probes are paused" if arguments.probes else "The daemon has released the driver"
            print(f"{what} for {duration(seconds or 0)}.")
        return 0
    finally:
        if not keep_pause:
            with contextlib.suppress(OSError):
                pause.unlink()  # The daemon watches the pause files, so it needs no request.


def _release_driver(folder: StateFolder, pause: Path, probes_only: bool, gpus: list[str]) -> bool:
    """Tells the daemon about the pause, stops `qualify`, and waits until all have released the driver.

    With `probes_only`, it waits only until their CUDA contexts are gone.

    Returns whether a daemon is running. Raises UserError if a process still holds the driver.
    """
    request: PausesChanged = {"do": "heed_pauses", "gpus": gpus}
    if pause.parent != folder.path:
        request["spare"] = str(pause.parent)
    answer = control.ask(folder, request)
    if answer is None:
        _print_notice(
            f"No daemon uses {printable(folder.path, 4096)}. "
            "A daemon that starts with this folder will obey this pause."
        )
    elif answer["held_by"]:
        raise _stuck_error(answer["held_by"])
    # A pause of only the probes does not stop a `qualify` that runs inside a job. A site's own Prolog may make such
    # a pause, and one job's Prolog must not stop another job's `qualify`.
    if held_by := qualify_runs.end(folder, gpus, "a pause", time.monotonic() + _QUALIFY_ENDS_WITHIN, probes_only):
        raise UserError(f"the driver is still held by a qualify that did not stop: pid {listed(held_by)}")
    holders = _wait_for_other_commands(folder, "context" if probes_only else "driver")
    # If only some GPUs are paused, a CUDA context that still exists is assumed to be on one of the other GPUs.
    if holders and not gpus:
        named = "; ".join(map(_describe, holders))
        if any(holder.is_certain for holder in holders):
            raise UserError(f"the driver is still held by {named}. End each with `kill -9`, and try again")
        _print_notice(f"The driver may still be held by {named}. Only root can tell.")
    return answer is not None


def _wait_for_other_commands(folder: StateFolder, holding: Holding) -> list[DriverHolder]:
    """Waits for other commands and a second daemon to obey the pause. Returns their children that have not ended.

    An announcement alone delays the pause only for a moment, because a suspended command keeps its announcement, and
    any user can make one.
    """
    began, names = time.monotonic(), (PROBE_NAME,) if holding == "context" else stuck_processes.CHILD_NAMES
    while folder.is_announced(holding):
        if (waited := time.monotonic() - began) > _NOTICED_WITHIN:
            holders = driver_holders.find(names, lambda pid: folder.is_announced(holding, pid), folder.owner())
            if not holders or waited > _RELEASE_TIMEOUT:
                return holders
        time.sleep(0.02 if waited < _NOTICED_WITHIN else 0.2)
    return []


def _describe(holder: DriverHolder) -> str:
    command = driver_holders.command_of(holder.parent, COMMANDS)
    user = UserNames()(holder.uid) or holder.uid
    parent = f"`{command}` with pid {holder.parent}" if command else f"pid {holder.parent}"
    state = ", suspended" if holder.is_suspended else ""
    return f"pid {holder.pid} ({holder.name}{state}, user {user}, started by {parent})"


def _wait_for_dying_children(procfs: Path, folder: StateFolder) -> None:
    """Waits for killed child processes of an earlier daemon or command to end. Raises UserError if one stays.

    Such a child may be stuck in the driver, and no running process keeps track of it. A child of an untrusted user is
    only named, because it can't be shown to hold the driver.
    """
    deadline = time.monotonic() + _RELEASE_TIMEOUT
    while (dying := stuck_processes.find(procfs, None)) and time.monotonic() < deadline:
        time.sleep(0.1)
    if dying and (trusted := stuck_processes.find(procfs, folder.owner())):
        raise _stuck_error([process.pid for process in trusted])
    if dying:
        pids = listed([process.pid for process in dying])
        _print_notice(f"The driver may still be held by pid {pids}, which a user's command has left behind.")


def _print_notice(text: str) -> None:
    # Standard output belongs to the user's command. Standard error may be a file on a full disk.
    with contextlib.suppress(OSError):
        print(text, file=sys.stderr)


def _stuck_error(pids: list[int]) -> UserError:
    return UserError(f"the driver is still held: pid {listed(pids)} is stuck in the driver, and only a reboot ends it")


def _run_command(command: list[str]) -> int:
    """Runs the user's command, passes signals on to it, and returns its exit status as a shell would."""
    try:
        child = subprocess.Popen(command, close_fds=False)
    except OSError as error:
        _print_notice(f"{printable(command[0])}: {error.strerror}")
        return 127 if isinstance(error, FileNotFoundError) else 126  # A shell uses the same exit statuses.

    def pass_on(number: int, _: object) -> None:
        if number != signal.SIGINT or not _in_foreground():  # The terminal has already sent Ctrl-C to the command.
            child.send_signal(number)

    # Signals go to the command and do not end this process, because the pause must last until the command has ended.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT):
        signal.signal(number, pass_on)
    status = child.wait()
    return status if status >= 0 else 128 - status


def _in_foreground() -> bool:
    try:
        return os.tcgetpgrp(0) == os.getpgrp()
    except OSError:
        return False
