"""A child's tie to its parent. It is on every probe's start-up path, so it imports next to nothing."""

import ctypes
import os

PARENT_VARIABLE = "GPU_HEALTH_PARENT_PID"
WORKER_NAME = "gpu-health-nvml"  # the kernel keeps 15 characters
PROBE_NAME = "gpu-health-cuda"
STRESS_NAME = "gpu-health-qual"
_PR_SET_PDEATHSIG, _PR_SET_NAME, _PR_SET_CHILD_SUBREAPER = 1, 15, 36
_SIGKILL = 9


def die_with_parent() -> None:
    die_with(int(os.environ.get(PARENT_VARIABLE, -1)))


def die_with(parent: int) -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(_SIGKILL))
    if os.getppid() != parent:  # it died before we asked
        os._exit(1)


def adopt_orphans() -> None:
    """A child's children become this process's own when that child ends."""
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1))


def take_name(name: str) -> None:
    """The name tells our probes from jobs, and shows a later daemon which stuck processes are ours."""
    ctypes.CDLL(None).prctl(_PR_SET_NAME, name.encode())


def describe_bug(error: BaseException) -> str:
    """The exception, and the last line of our own code that it passed through."""
    place, step = "", error.__traceback__
    while step:
        if (module := step.tb_frame.f_globals.get("__name__", "")).startswith("gpu_health."):
            place = f" in {module}, line {step.tb_lineno}"
        step = step.tb_next
    return f"{error!r}{place}"


def send_line(line: str) -> None:
    # The pipe also takes whatever the driver prints, which may not have ended its line.
    data = f"\n{line}\n".encode(errors="replace")
    try:
        while data:
            data = data[os.write(1, data) :]
    except OSError:  # nobody is listening
        os._exit(1)
