"""What qualify leaves in a simulated node's state folder, without the time that its tests take."""

import contextlib
import subprocess
import sys
from pathlib import Path

from gpu_health.model.qualification import Qualification
from gpu_health.state import qualify_results
from gpu_health.state.folder import StateFolder


def record(node, slot, outcome, **more):
    """Returns what the user is told."""
    result = Qualification(node.gpus[slot]["uuid"], node.gpus[slot]["address"], outcome, **more)
    return qualify_results.record(StateFolder(node.state), [result], node.procfs)


@contextlib.contextmanager
def announced_run(node, slot, *how):
    """Its `child` has a context on that GPU."""
    command = [sys.executable, Path(__file__).with_name("announced_run.py"), node.folder, str(slot), *how]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as run:
        try:
            run.child = int(run.stdout.readline())
            yield run
        finally:
            run.kill()
