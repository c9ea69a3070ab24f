"""Runs the exporter, and appends each answer of the driver to a file.

Usage: python -m tools.realcard.recorded FILE [ARGUMENTS]
"""

import os
import sys

from gpu_health.children.launcher import Launcher
from tools.realcard import libraries
from tools.realcard.recorder import Recorder, cuda_scope

TIMER_VARIABLE = "REALCARD_TIMER"  # If set, this names the folder with the pipes of `call_timer`.
_FILE_VARIABLE = "REALCARD_CALLS"


def worker() -> None:
    from gpu_health.children.nvml.main import main
    from tools.realcard.call_timer import CallTimer

    library, file, folder = libraries.nvml(), os.environ[_FILE_VARIABLE], os.environ.get(TIMER_VARIABLE)
    main(CallTimer(library, file, folder) if folder else Recorder(library, file))


def probe() -> None:
    from gpu_health.children.probe.main import main

    main(Recorder(libraries.cuda(), os.environ[_FILE_VARIABLE], cuda_scope()))


if __name__ == "__main__":
    from gpu_health import cli

    entries = "tools.realcard.recorded:worker", "tools.realcard.recorded:probe"
    launcher = Launcher(*entries, {_FILE_VARIABLE: sys.argv[1]}, simulated=libraries.is_rehearsal())
    sys.exit(cli.main(sys.argv[2:], launcher))
