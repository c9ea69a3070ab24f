"""The script that the archive's command runs. It undoes the side effects of Python's start, and calls the exporter."""

import os
import sys

from gpu_health.cli import main

# The exporter starts its children with this path. It is set here, because PYTHONEXECUTABLE applies even with -I.
sys.executable = os.path.join(os.path.dirname(__file__), "python3")
# The fixes name the exporter's command by this path.
sys.argv[0] = os.path.join(os.path.dirname(os.path.dirname(__file__)), "bin/gpu-health-exporter")

# In the C locale, Python sets LC_CTYPE for itself. `doctor` and `pause -- COMMAND` need the user's original value.
try:
    with open("/proc/self/environ", "rb") as file:
        os.environ.pop("LC_CTYPE", None)
        for entry in file.read().split(b"\0"):
            if entry.startswith(b"LC_CTYPE="):
                os.environb[b"LC_CTYPE"] = entry.removeprefix(b"LC_CTYPE=")
    with open("/proc/self/comm", "w") as name:  # This is the name that ps and top show.
        name.write("gpu-health-exporter")
except OSError:  # A sandbox may refuse access to either file.
    pass

sys.exit(main())
