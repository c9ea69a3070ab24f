"""Lets a child process name itself, write to its parent, and end when its parent ends or is suspended.

Every probe imports this module as it starts, so the module imports as little as possible.
"""

import _thread
import ctypes
import os
import time

PARENT_VARIABLE = "GPU_HEALTH_PARENT_PID"
# If this variable is set, the child also ends when its parent is suspended. Commands set it, and the daemon does not.
FOLLOW_VARIABLE = "GPU_HEALTH_END_IF_PARENT_STOPS"
WORKER_NAME = "gpu-health-nvml"  # Linux keeps only 15 characters of a process name
PROBE_NAME = "gpu-health-cuda"
STRESS_NAME = "gpu-health-qual"
_PR_SET_PDEATHSIG, _PR_SET_NAME, _PR_SET_CHILD_SUBREAPER = 1, 15, 36
_SIGKILL, _SIGTERM = 9, 15
_LOOK_AT_PARENT_EVERY = 0.1  # seconds
_TIME_TO_END = 1.0  # the seconds between SIGTERM and SIGKILL


def die_with_parent() -> None:
    """Makes this process end when its parent ends. The parent's PID is read from the environment."""
    die_with(int(os.environ.get(PARENT_VARIABLE, -1)))
    if os.environ.get(FOLLOW_VARIABLE):
        try:  # noqa: SIM105 (importing contextlib would slow the start)
            _thread.start_new_thread(_end_when_parent_is_suspended, ())
        except RuntimeError:  # A limit allows no more threads. The child's real work matters more.
            pass


def _end_when_parent_is_suspended() -> None:
    """Ends this process once its parent is suspended, because nobody else could make it let go of the driver."""
    try:
        parent = int(_stat_fields("self")[1])  # /proc may number processes differently than os.getppid() does.
        while _stat_fields(parent)[0] != b"T":
            time.sleep(_LOOK_AT_PARENT_EVERY)
    except (OSError, LookupError):
        return
    os.kill(os.getpid(), _SIGTERM)
    time.sleep(_TIME_TO_END)
    os.kill(os.getpid(), _SIGKILL)


def _stat_fields(pid: int | str) -> list[bytes]:
    """Returns the fields of /proc/PID/stat that follow the name. The first two are the state and the parent's pid."""
    with open(f"/proc/{pid}/stat", "rb") as stat:
        return stat.read().rpartition(b") ")[2].split()


def die_with(parent: int) -> None:
    """Asks Linux to kill this process when its parent ends. Exits at once if `parent` is no longer the parent."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(_SIGKILL))
    if os.getppid() != parent:  # the parent died before the signal was requested
        os._exit(1)


def adopt_orphans() -> None:
    """Makes this process the new parent of any descendant whose own parent ends."""
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1))


def take_name(name: str) -> None:
    """Sets the name of this process.

    The exporter uses the name to tell its probes from jobs, and to recognise stuck children of an earlier daemon.
    """
    ctypes.CDLL(None).prctl(_PR_SET_NAME, name.encode())


def describe_bug(error: BaseException) -> str:
    """Returns a text with the exception, and the innermost line of the exporter's code in its traceback."""
    place, step = "", error.__traceback__
    while step:
        if (module := step.tb_frame.f_globals.get("__name__", "")).startswith("gpu_health."):
            place = f" in {module}, line {step.tb_lineno}"
        step = step.tb_next
    return f"{error!r}{place}"


def send_line(line: str) -> None:
    """Writes a line to the parent process. Exits if the parent can't be reached."""
    # The driver may print to the same pipe without ending its line, so each message begins with a newline.
    data = f"\n{line}\n".encode(errors="replace")
    try:
        while data:
            data = data[os.write(1, data) :]
    except OSError:  # the parent no longer reads the pipe
        os._exit(1)
