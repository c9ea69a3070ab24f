"""What the archive's command runs: undoes the traces of the interpreter's start, then calls the exporter."""

import os
import sys

from gpu_health.cli import main

sys.executable = os.path.join(os.path.dirname(__file__), "python3")  # for the children; PYTHONEXECUTABLE beats -I
sys.argv[0] = os.path.join(os.path.dirname(os.path.dirname(__file__)), "bin/gpu-health-exporter")  # for the fixes

# Under the C locale Python sets LC_CTYPE for itself. doctor and `pause -- COMMAND` must get the user's own.
try:
    with open("/proc/self/environ", "rb") as file:
        os.environ.pop("LC_CTYPE", None)
        for entry in file.read().split(b"\0"):
            if entry.startswith(b"LC_CTYPE="):
                os.environb[b"LC_CTYPE"] = entry.removeprefix(b"LC_CTYPE=")
    with open("/proc/self/comm", "w") as name:  # for ps and top
        name.write("gpu-health-exporter")
except OSError:  # a sandbox may refuse either
    pass

sys.exit(main())
