"""Lets a child process name itself, write to its parent, and end when its parent ends.

Every probe imports this module as it starts, so the module imports as little as possible.
"""

import ctypes
import os

PARENT_VARIABLE = "GPU_HEALTH_PARENT_PID"
WORKER_NAME = "gpu-health-nvml"  # Linux keeps only 15 characters of a process name
PROBE_NAME = "gpu-health-cuda"
STRESS_NAME = "gpu-health-qual"
_PR_SET_PDEATHSIG, _PR_SET_NAME, _PR_SET_CHILD_SUBREAPER = 1, 15, 36
_SIGKILL = 9


def die_with_parent() -> None:
    """Makes this process end when its parent ends. The parent's PID is read from the environment."""
    die_with(int(os.environ.get(PARENT_VARIABLE, -1)))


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
