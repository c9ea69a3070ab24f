"""Data flows one way, and each process loads only what it needs."""

import ast
import subprocess
import sys
from typing import get_args

import pytest

from gpu_health.model.reading_keys import ReadingKey
from gpu_health.model.readings import NVLINK_RATE, READINGS
from gpu_health.model.reasons import REASONS, ReasonName
from programs import ROOT

PACKAGE = ROOT / "exporter/gpu_health"
BASE = {"model", "common", "__version__"}
CORE = {"config", "children", "verdict", "status", "sources", "state", "history", "monitor", "outputs", "web"}
# What each package may import, besides itself and the base. Only the commands may import everything.
MAY_IMPORT = {
    "common": set(),
    "model": set(),
    "config": set(),
    "children": set(),
    "verdict": set(),
    "status": set(),
    "sources": {"children"},
    "state": {"config", "sources"},
    "history": {"config"},
    "monitor": {"config", "children", "verdict", "sources", "state", "history"},
    "outputs": {"status", "history", "config"},
    "web": {"status", "history", "config", "outputs"},
    "client": CORE | {"simulator"},
    "doctor": CORE | {"client", "simulator"},
    "slurm": CORE | {"client"},
    "kubernetes": CORE | {"client"},
    "qualify": CORE | {"client", "slurm"},
    "simulator": {"children", "history", "config", "cli"},
    "cli": {"commands", "children"},
    "__main__": {"cli"},
}
# These take the time as an argument, and touch nothing outside.
PURE = """model/*.py verdict/*.py status/[!_]*.py
kubernetes/decision.py kubernetes/incidents.py kubernetes/objects.py
qualify/judge.py qualify/speed.py qualify/readings.py qualify/counters.py qualify/conditions.py
qualify/floor.py qualify/health.py qualify/pairs.py slurm/repair/plan.py
monitor/probing/plan.py monitor/probing/records.py monitor/node.py monitor/inventory.py monitor/faults.py
monitor/gpu_state.py monitor/usage.py monitor/xid_merger.py monitor/tenants.py monitor/cards.py
history/pending.py history/changes.py history/answer.py history/incidents.py history/findings.py
history/fleet.py monitor/node_tenants.py monitor/job_recording.py outputs/anonymous.py
doctor/job/runs.py doctor/job/case.py doctor/job/conclusion.py""".split()  # noqa: SIM905
HARMLESS = """__future__ bisect collections csv dataclasses datetime functools itertools math pathlib re shlex
statistics typing typing_extensions msgspec zlib gpu_health""".split()  # noqa: SIM905


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import, which this test could not follow"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_point_one_way():
    wrong = []
    for path in PACKAGE.rglob("*.py"):
        part = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        used = {name.split(".")[1] for name in imports(path) if name.startswith("gpu_health.")}
        if part != "commands":
            wrong += [(path.name, name) for name in used - BASE - {part} - MAY_IMPORT.get(part, set())]
    assert wrong == []


@pytest.mark.parametrize("pattern", PURE)
def test_the_pure_parts_have_no_clock_and_no_way_out(pattern):
    used = {name.split(".")[0] for path in PACKAGE.glob(pattern) for name in imports(path)}
    assert used
    assert used - set(HARMLESS) == set()


@pytest.mark.parametrize(
    ("module", "unwanted"),
    [
        ("commands.daemon", {"pynvml", "grpc", "yaml", "bcrypt", "lightkube", "msgspec", "gpu_health.simulator"}),
        ("slurm.command", {"asyncio", "msgspec", "pynvml", "sqlite3", "gpu_health.monitor"}),
        ("commands.check", {"asyncio", "pynvml", "sqlite3", "gpu_health.monitor"}),
        ("commands.history", {"asyncio", "pynvml", "gpu_health.monitor"}),
        ("children.nvml.main", {"pydantic", "asyncio", "dataclasses", "gpu_health.simulator"}),
        ("children.probe.main", {"json", "re", "typing", "pynvml", "gpu_health.simulator"}),
    ],
)
def test_what_each_process_loads(module, unwanted):
    code = f"import sys; sys.path[:] = {sys.path!r}; import gpu_health.{module}; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-S", "-c", code], capture_output=True, text=True, check=True).stdout
    assert unwanted & set(loaded.split()) == set()


def test_the_types_list_exactly_what_the_catalogues_hold():
    assert list(get_args(ReasonName)) == list(REASONS)
    assert set(get_args(ReadingKey)) == {NVLINK_RATE, *(row.key for row in READINGS)}


def test_the_worker_starts_without_the_modules_that_pynvml_does_not_use():
    code = f"""import sys; sys.path[:] = {sys.path!r}
from gpu_health.children import channel
from gpu_health.children.nvml import start
channel.die_with_parent = sys.exit  # the worker's first step
try:
    start.main()
finally:
    print(*sys.modules)
    print(sys.modules["pynvml"].find_library("c"))"""
    done = subprocess.run([sys.executable, "-S", "-c", code], capture_output=True, text=True, check=True)
    loaded, found = done.stdout.splitlines()
    assert ({"subprocess", "tempfile"} & set(loaded.split()), found) == (set(), "libc.so.6")
