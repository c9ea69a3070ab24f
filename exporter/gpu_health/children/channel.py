"""A child's tie to its parent. It is on every probe's start-up path, so it imports next to nothing."""

import ctypes
import os

PARENT_VARIABLE = "GPU_HEALTH_PARENT_PID"
_PR_SET_PDEATHSIG = 1
_SIGKILL = 9


def die_with_parent() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(_SIGKILL))
    if str(os.getppid()) != os.environ.get(PARENT_VARIABLE):  # it died before we asked
        os._exit(1)


def send_line(line: str) -> None:
    # The pipe also takes whatever the driver prints, which may not have ended its line.
    data = f"\n{line}\n".encode()
    try:
        while data:
            data = data[os.write(1, data) :]
    except OSError:  # nobody is listening
        os._exit(1)
