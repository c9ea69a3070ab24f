"""The steps that need the machine's own PyTorch.

`torch-doctor` runs `doctor` with PyTorch. `torch-power` measures the power that a real workload draws, for comparison
with `qualify`.
"""

from __future__ import annotations

import json
import shutil
import statistics
import sys
import time

from tools.realcard import status, vacancy
from tools.realcard.asking import HelperProcess, pinned_to
from tools.realcard.daemon import Daemon
from tools.realcard.session import Failed, Session, Skipped

_HAS_TORCH = "import importlib.util, sys; sys.exit(not importlib.util.find_spec('torch'))"
_SIZE = 8192
_SECONDS, _SAMPLE_EVERY = 12.0, 0.25


def _python_with_torch(session: Session) -> str:
    if named := session.tools.python:
        candidates = [named]
    elif session.simulated_node:
        raise Skipped("a real PyTorch can't see a simulated GPU")
    else:
        candidates = list(dict.fromkeys(filter(None, (sys.executable, *map(shutil.which, ("python3", "python"))))))
    for python in candidates:
        if not session.run([python, "-c", _HAS_TORCH]).status:
            return python
    raise Skipped(f"there is no PyTorch in {' or '.join(candidates)}; use --python to name another Python")


def try_doctor(session: Session) -> None:
    """Runs `doctor` twice: in the current environment, and with a UUID in CUDA_VISIBLE_DEVICES.

    The second run matters because PyTorch parses that variable itself.
    """
    python, runs = _python_with_torch(session), session.notes.setdefault("runs", {})

    def ask_doctor(name: str, variables: dict[str, str]) -> status.Document:
        # The first import of PyTorch can be slow.
        command = session.exporter("doctor", f"--python={python}", "--probe.timeout=50s", "--format=json")
        finished = session.run(command, variables)
        document = runs[name] = json.loads(finished.output)
        torch, cause = document["torch"], document["diagnosis"]["cause"]
        if not torch or torch["problem"]:
            raise Failed(f"{name}: PyTorch gave no answer: {torch['problem'] if torch else cause}")
        if not torch["cuda_version"]:
            raise Skipped(f"PyTorch {torch['version']} is a build without CUDA, and doctor says: {cause}")
        devices = len(document["devices"])
        session.lines.append(f"{name}: PyTorch {torch['version']} counts {torch['count']}, and CUDA {devices}. {cause}")
        if finished.status:
            raise Failed(f"{name}: doctor gave exit status {finished.status}")
        tensors = ", ".join(f"cuda:{tried['cuda']} {tried['result']}" for tried in torch["tensors"])
        session.lines.append(f"{name}: PyTorch's test tensor: {tensors or 'not tried'}")
        return dict(document)

    for device in ask_doctor("as it is", {})["devices"][:1]:
        ask_doctor("by UUID", pinned_to(device["uuid"]))


def _watch_power(session: Session, daemon: Daemon, uuid: str) -> None:
    """Samples the GPU's power and clocks into the step's notes. Skips the step if another process appears."""
    samples = session.notes["samples"] = []
    end = time.monotonic() + (2 * _SAMPLE_EVERY if session.quick else _SECONDS)
    while not samples or time.monotonic() < end:
        daemon.get("/metrics")
        time.sleep(_SAMPLE_EVERY)
        gpu = status.gpu_of(daemon.status(), uuid)
        if len(gpu["processes"]) > 1:
            raise Skipped("the matrix product stopped, because another process began to use the GPU")
        samples.append({key: value for key, value in gpu["telemetry"].items() if "watts" in key or "clock" in key})


def measure_power(session: Session) -> None:
    """Measures the power that the GPU draws while PyTorch multiplies matrices.

    The exporter's daemon reads the power, as it does for `qualify`. The step only reports the figures, and never fails
    because of them.
    """
    python = _python_with_torch(session)
    document, vacant = vacancy.find(session)
    if not (whole := [uuid for uuid in vacant if status.gpu_of(document, uuid)["uuid"] == uuid]):
        raise Skipped("only MIG instances are free, and one instance can't load a whole card")
    uuid = whole[0]
    product = HelperProcess(session, "PyTorch", [python, "-m", "tools.realcard.matrix_product"], pinned_to(uuid))
    torch = session.notes["torch"] = product.ask("load")
    if not torch["cuda_version"]:
        raise Skipped(f"PyTorch {torch['version']} is a build without CUDA")
    daemon = Daemon(session, f"--poll.interval={_SAMPLE_EVERY}", "--probe.interval=0")
    vacancy.confirm(session, [uuid])
    product.ask("start", "cuda", _SIZE)
    product.send("run")
    _watch_power(session, daemon, uuid)
    product.send("rest")
    session.notes |= product.answer()
    product.exit()

    session.lines.append(f"{session.notes['operations_per_second'] / 1e12:.0f} TFLOP/s in half precision")
    samples = session.notes["samples"]
    warm = samples[len(samples) // 2 :]  # The driver reports an average, which takes a while to rise.
    if not (readings := [sample["gpu_power_watts"] for sample in warm if sample.get("gpu_power_watts")]):
        raise Skipped("this GPU doesn't say how much power it draws")
    watts = session.notes["watts"] = statistics.median(readings)
    limit = samples[-1].get("gpu_power_limit_watts")
    session.lines.append(f"it draws {watts:.0f} W" + (f", {watts / limit:.0%} of the power limit" if limit else ""))
    if qualify_watts := session.results.steps.get("qualify", {}).get("watts", {}).get(uuid):
        session.notes["qualify_share"] = qualify_watts / watts
        session.lines.append(
            f"the compute pass of qualify drew {qualify_watts:.0f} W, {qualify_watts / watts:.0%} of that"
        )
