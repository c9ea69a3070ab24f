"""A job's PYTHONPATH replaces none of our libraries, and an install that relies on the variable keeps working."""

import json
import os
import subprocess
import sys

import pytest

from gpu_health.cli import in_order
from rig import environment


@pytest.mark.parametrize(
    ("path", "given", "expected"),
    [
        ("job std site ours", "job", "std site ours job"),
        ("job ours std site", "job ours", "std ours site job"),
        ("job ours libraries std site", "job ours libraries", "std ours libraries site job"),
        ("job std site", "job std", "std site job"),
    ],
)
def test_order(path, given, expected):
    assert in_order(path.split(), given.split(), ["std"], "ours") == expected.split()


@pytest.mark.slow
@pytest.mark.parametrize("installed_by_path", [False, True])
def test_doctor_and_its_children_under_a_jobs_path(tmp_path, installed_by_path):
    for name in ("pydantic", "pynvml", "typing", "dataclasses", "json", "ctypes", "signal"):
        (tmp_path / f"{name}.py").write_text("raise ImportError('the job has its own')")
    path = [str(tmp_path), *(filter(os.path.isabs, sys.path) if installed_by_path else ())]
    path.sort(key=lambda entry: (entry != str(tmp_path), not entry.endswith("/exporter")))
    command = [sys.executable, *["-S"] * installed_by_path, "-m", "gpu_health", "doctor", "--demo", "--format=json"]
    variables = environment({"PYTHONPATH": os.pathsep.join(path)})
    done = subprocess.run(command, env=variables, cwd=tmp_path, capture_output=True, text=True, timeout=80)
    assert done.stderr == ""
    assert json.loads(done.stdout)["devices"][0]["result"] == "works"
