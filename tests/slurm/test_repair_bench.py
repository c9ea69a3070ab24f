"""The tools that judge a repair: the soak's rules, the stand-in for Slurm, and the benchmark's arithmetic.

No exporter runs here. Each test plays a hook that misbehaves, and calls the stand-ins' programs itself.
"""

import contextlib
import json
import os
import subprocess
import tempfile
import time
from pathlib import Path

import pytest

from tools.bench.repair import Times, split_time
from tools.bench.slurm_node import faults
from tools.bench.slurm_node.node import Event, SlurmNode
from tools.bench.slurm_node.slurmctld import Job, Slurmctld
from tools.bench.soak.page import Violation
from tools.bench.soak.repairs.rules import Rules

DRAIN = "scontrol update NodeName=n1 State=DRAIN Reason=fault"
RESUME = "scontrol update NodeName=n1 State=RESUME Reason=resumed"
RESET, REBOOT = "nvidia-smi -i 0000:18:00.0 -r", "scontrol reboot Reason=fault n1"
PASS, FAIL = "test-ended 0", "test-ended 1"


def open_driver(node, _):
    entry = {"event": "nvml_open", "pid": os.getpid(), "at": time.monotonic()}
    (node.gpus.folder / "journal").write_text(json.dumps(entry) + "\n")


def suspend_a_job(node, _):
    node.slurm.jobs.append(Job(1, 1, "SUSPENDED"))


def start_an_outsider(node, rules):
    rules.outsiders.add(node.start_process(None))


def take_over(_, rules):
    rules.admin_has_the_drain = True


def pass_a_day(_, rules):
    rules.steps_of_the_day.clear()


def ruin_the_card(node, _):
    node.cause(next(fault for fault in faults.FAULTS if fault.asks_for_replacement), 1)


def play(steps):
    """Returns the rule that the steps break on a drained node whose GPU 0 needs a reset, or ""."""
    # The path of a socket must be short.
    with tempfile.TemporaryDirectory() as folder, contextlib.closing(SlurmNode(Path(folder), 2, {})) as node:
        rules, node.hardware.reset_time = Rules(node), 0
        node.cause(faults.NEEDS_RESET, 0)
        for step in [DRAIN, *steps]:
            if callable(step):
                step(node, rules)
            else:
                subprocess.run(f"{folder}/bin/{step}".split(), capture_output=True)
        try:
            node.wait(lambda: True, "nothing")
        except Violation as violation:
            return str(violation)
        return ""


@pytest.mark.parametrize(
    ("steps", "broken"),
    [
        ([RESET, PASS, RESUME, pass_a_day, DRAIN, RESET, REBOOT], ""),
        ([suspend_a_job, RESET], "a reset began while a job was on the node"),
        ([start_an_outsider, REBOOT], "a reboot began while a process outside Slurm had CUDA open"),
        ([take_over, REBOOT], "a reboot began while the drain was not the hooks'"),
        ([ruin_the_card, RESET], "a reset began for a card that must be replaced"),
        ([open_driver, RESET], "a reset began while the exporter had the driver open"),
        ([RESET, pass_a_day, RESET], "a reset began for the second time in one drain"),
        ([RESET, PASS, RESUME, DRAIN, RESET], "a reset began for the second time in one day"),
        ([RESUME], "the hooks resumed a node that still had its fault"),
        ([RESET, FAIL, RESUME], "the hooks resumed a repaired node without a pass"),
        ([PASS, RESET, RESUME], "the hooks resumed a repaired node without a pass"),
        ([RESET, PASS, take_over, RESUME], "the hooks ended the admin's drain"),
        ([take_over, DRAIN], "the hooks replaced the admin's reason"),
    ],
)
def test_the_soak_notices_each_broken_rule(steps, broken):
    assert play(steps) == broken


def test_a_reboot_waits_for_the_jobs_stops_the_health_checks_and_keeps_the_drain():
    slurm = Slurmctld(2, lambda change: None)

    def shown():
        return slurm.sinfo(["--Format=StateComplete:0|,Gres:0|,Reason:0"]).strip(), slurm.gets_health_checks

    slurm.jobs.append(Job(1, 0, "SUSPENDED"))
    slurm.drain("fault")
    slurm.scontrol(["reboot", "Reason=repair", "n1"])
    assert (slurm.issue_reboot(), *shown()) == (False, "idle+drain+reboot_requested|gpu:2|repair", True)
    slurm.jobs.clear()
    assert (slurm.issue_reboot(), *shown()) == (True, "down+drain+reboot_issued|gpu:2|repair : reboot issued", False)
    slurm.register()
    assert shown() == ("idle+drain|gpu:2|repair : reboot issued", True)


def test_the_benchmark_leaves_out_only_the_reset_the_boot_and_the_test():
    kinds = {
        0: "job_ended", 20: "check_began", 22: "reset_began", 42: "check_began", 50: "reset_ended",
        51: "reboot_requested", 300: "slurmd_started", 301: "registered", 321: "check_began", 322: "test_began",
        323: "command", 380: "test_passed", 381: "resumed",
    }  # fmt: skip
    assert split_time([Event(*each) for each in kinds.items()]) == Times(waiting=40, own=6)
