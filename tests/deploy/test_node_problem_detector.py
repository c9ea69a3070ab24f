"""The plugin, called as its config says, against the real daemon on a simulated node."""

import ast
import json
import re
import shlex
import signal
import subprocess
from pathlib import Path

import pytest

from programs import ROOT
from rig import PATIENCE, becomes, environment

FOLDER = ROOT / "node-problem-detector"
CONFIG = json.loads((FOLDER / "gpu-health.json").read_text())
(RULE,) = CONFIG["rules"]


def plugin(node, exporter, *flags, accept_demo=True):
    command = [FOLDER / Path(RULE["path"]).name, *RULE["args"], f"--url={exporter.url}", "--boot-grace=0"]
    command += [f"--exporter={shlex.join(node.program)}", *["--accept-demo"] * accept_demo, *flags]
    done = subprocess.run(command, env=environment(), capture_output=True, text=True, timeout=PATIENCE)
    (message,) = done.stdout.splitlines()
    assert len(message) <= CONFIG["pluginConfig"]["max_output_length"]
    assert not done.stderr
    return done.returncode, message


def test_the_rule_sets_a_condition_that_is_declared():
    assert (RULE["type"], [RULE["condition"]]) == ("permanent", [c["type"] for c in CONFIG["conditions"]])


def test_it_uses_nothing_that_python_3_6_lacks():
    source = (FOLDER / "check-gpu-health").read_text()
    code = ast.unparse(ast.parse(source, feature_version=(3, 6)))
    newer = r"__future__|capture_output|text=True|remove(pre|suf)fix|CLOCK_BOOTTIME|\b(tuple|list|dict|set)\[|\| None"
    assert not re.search(newer, code)


@pytest.mark.slow
def test_it_follows_a_fault_and_its_repair(node):
    exporter = node.start()
    node.set(1, mode="prohibited")
    becomes(lambda: plugin(node, exporter), (1, "GPU 1: compute_prohibited"))
    becomes(lambda: plugin(node, exporter, "--boot-grace=1e12"), (2, "still booting: GPU 1: compute_prohibited"))
    node.set(1, mode="exclusive_process")
    becomes(lambda: plugin(node, exporter), (0, "ok: every GPU is fit for jobs"))
    becomes(lambda: plugin(node, exporter, "--fail-on", "exclusive_mode"), (1, "GPU 1: exclusive_mode"))


@pytest.mark.slow
def test_a_pause_is_unknown_though_a_fault_is_known(node):
    exporter = node.start()
    node.xid(1, 79)
    becomes(lambda: plugin(node, exporter), (1, "GPU 1: gpu_lost"))
    node.command("pause")
    becomes(lambda: plugin(node, exporter), (2, "can't tell: paused"))


def test_a_node_without_nvidia_hardware_is_fine(make_node):
    node = make_node(gpus=0)
    node.fail(None, nvmlInitWithFlags=12)
    exporter = node.start()
    becomes(lambda: plugin(node, exporter), (0, "ok: no NVIDIA GPU on this node"))


@pytest.mark.slow
def test_whatever_keeps_it_from_a_verdict_is_unknown(node):
    node.fail(1, nvml=999)
    exporter = node.start()
    becomes(lambda: plugin(node, exporter), (2, "can't tell: GPU 1: query_failed"))
    becomes(lambda: plugin(node, exporter, accept_demo=False), (2, "can't tell: the daemon's GPUs are simulated"))
    assert plugin(node, exporter, "--exporter=false") == (2, "can't tell: check gave no verdict")
    assert plugin(node, exporter, "--exporter=no-such-program")[0] == 2
    assert plugin(node, exporter, "--no-such-flag")[0] == 2
    exporter.process.send_signal(signal.SIGSTOP)
    status, message = plugin(node, exporter)
    assert (status, message.endswith("in time")) == (2, True)


def test_a_node_that_has_lost_every_gpu_has_a_problem(make_node):
    node = make_node(gpus=0)
    exporter = node.start("--expect.gpus=2")
    becomes(lambda: plugin(node, exporter), (1, "gpu_missing"))
