"""Runs the stress process of `qualify` on a little memory, with one round each of the memory, host and compute passes.

The process supplies its own commands and exits normally, so compute-sanitizer can start it like any program.
"""

import io
import json
import sys

from gpu_health.children.stress.cuda import StressCuda
from gpu_health.children.stress.main import report, serve
from tools.realcard import libraries

COMMANDS = (("open", 256 * 2**20), ("memory", 0), ("host", 0), ("compute", 0))


def _library() -> object:
    if libraries.is_rehearsal():
        from gpu_health.simulator.stress_library import StressLibrary

        return StressLibrary()
    return None


if __name__ == "__main__":
    report(0.0)
    sys.stdin = io.StringIO("\n".join(map(json.dumps, COMMANDS)))
    serve(StressCuda(_library()), devices=1)
