"""`explain`, on every runbook and every Xid."""

import pytest

from gpu_health.cli import main
from gpu_health.commands import explain, runbooks
from gpu_health.model.policy import Policy
from gpu_health.model.xids import XIDS


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        (["mig_no_instances"], 0, "nvidia-smi"),
        (["MIG-no-instances"], 0, "nvidia-smi"),
        (["https://git.example.org/docs/runbooks/xid_fault.md"], 0, "## Drain"),
        (["79"], 0, "fallen off the bus"),
        (["79"], 0, "What to do: Drain the node and power-cycle it"),
        (["--owners.names", "79"], 0, "fallen off the bus"),
        (["--owners.names", "no", "79"], 0, "fallen off the bus"),
        (["Xid", "79"], 0, "explain gpu_lost"),
        (["[ 12.5] NVRM: Xid (PCI:0000:1a:00): 31, pid=79, name=python"], 0, "Xid 31: "),
        (["109", "--xid.severity=109=critical"], 0, "critical, as set at this site"),
        ([], 0, "torch_miscounts"),
        (["gpu_lots"], 2, "did you mean gpu_lost?"),
        (["9999"], 2, "not in this version's table"),
        (["../commands"], 2, "neither a reason"),
        (["\x1b[2J" + "9" * 100_000], 2, "neither a reason"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_names(capsys, tmp_path, arguments, status, words):
    assert main(["explain", *arguments, f"--state.dir={tmp_path}"]) == status
    out, errors = capsys.readouterr()
    assert words in (errors if status else out)
    assert "\x1b" not in out + errors and len(errors) < 300


def test_no_runbook_sends_the_reader_to_the_shared_page():
    assert [name for name in runbooks.names() if "(README.md#" in explain.runbook(name)] == []


def test_every_xid_leads_to_a_runbook():
    pages = {list(explain.describe_xid(xid, Policy()))[-1].split()[-1] for xid in XIDS}
    assert pages and pages <= set(runbooks.names())
