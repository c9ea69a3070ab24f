"""Runs the kit on a simulated node."""

import json
import re
import subprocess
import sys

from programs import ROOT
from rig import environment

KIT = (sys.executable, "-m", "tools.realcard")
MIB = 2**20


def start(folder, *arguments, program=KIT, cwd=ROOT, env=None):
    command = [*program, str(folder), "--quick", *map(str, arguments)]
    pipe = subprocess.PIPE
    return subprocess.Popen(command, cwd=cwd, env=environment(env), stdout=pipe, stderr=pipe, text=True)


def finish(kit, folder):
    """What each step found."""
    output, errors = kit.communicate(timeout=600)
    print(output)
    assert errors == ""
    files = list(folder.iterdir())
    assert len(files) <= 8
    assert all(re.fullmatch(r"[\w.-]+", file.name) and file.stat().st_size < 16 * MIB for file in files)
    return json.loads((folder / "results.json").read_text())["steps"]


def begin(node, folder, *steps, flags=(), env=None):
    return start(folder, f"--simulated-node={node.folder}", *(f"--only={step}" for step in steps), *flags, env=env)


def rehearse(node, folder, *steps, flags=(), env=None):
    kit = begin(node, folder, *steps, flags=flags, env=env)
    return finish(kit, folder), kit.returncode


def one_step(node, tmp_path, name, *flags, env=None):
    return rehearse(node, tmp_path / "results", name, flags=flags, env=env)[0][name]
