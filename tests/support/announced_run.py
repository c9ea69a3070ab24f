"""announced_run.py NODE_FOLDER SLOT [in_job] [deaf]: qualify as others see it, holding a context until told to stop.

It prints its child's pid once that has the context, and then why it stopped.
"""

import ctypes
import json
import os
import subprocess
import sys
import time
from pathlib import Path

from gpu_health.model.facts import Identity
from gpu_health.simulator.cuda_library import CudaLibrary
from gpu_health.simulator.world import FOLDER_VARIABLE
from gpu_health.state import qualify_runs
from gpu_health.state.folder import StateFolder


def hold_context():
    sys.stdin.readline()
    cuda = CudaLibrary()
    assert not (cuda.cuInit(0) or cuda.cuCtxCreate_v2(ctypes.byref(ctypes.c_void_p()), 0, 0))
    print(os.getpid(), flush=True)
    sys.stdin.read()  # until its parent is gone


def announce(folder, slot, *how):
    gpu = json.loads(Path(folder, "node.json").read_text())["gpus"][int(slot)]
    target = qualify_runs.AnnouncedTarget(Identity(gpu["address"], int(slot), gpu["uuid"], minor=gpu["minor"]))
    environment = os.environ | {FOLDER_VARIABLE: folder, "CUDA_VISIBLE_DEVICES": gpu["uuid"]}
    with (
        qualify_runs.announced(StateFolder(Path(folder, "state")), [target], 600, "in_job" in how) as run,
        subprocess.Popen([sys.executable, __file__], stdin=subprocess.PIPE, env=environment, bufsize=0) as child,
    ):
        run.started(child.pid)
        child.stdin.write(b"\n")
        while "deaf" in how or not (why := run.why_stop()):
            time.sleep(0.05)
    print(why)


if __name__ == "__main__":
    announce(*sys.argv[1:]) if sys.argv[1:] else hold_context()
