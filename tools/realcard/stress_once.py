"""python -m tools.realcard.stress_once: the child of `qualify`, which runs each of its passes once on a little memory.

It brings its own commands and ends in the ordinary way, so that it needs nothing from the tool that starts it.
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
