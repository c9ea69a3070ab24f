"""Whether `qualify` takes a machine that has Slurm's commands for a Slurm node."""

import pytest

from gpu_health.common.errors import CannotTell
from gpu_health.qualify import slurm
from gpu_health.slurm.settings import HookSettings


@pytest.mark.parametrize(
    ("complaint", "stream"),
    [("Node n1 not found", 1), ("Unable to contact slurm controller", 2), ("exec: /opt/slurm/scontrol: not found", 2)],
)
def test_when_slurm_fails_only_the_hosts_processes_can_show_that_this_is_no_node(tmp_path, complaint, stream):
    for name in ("scontrol", "sinfo"):
        (tmp_path / name).write_text(f"#!/bin/sh\necho '{complaint}' >&{stream}; exit 1\n")
        (tmp_path / name).chmod(0o755)
    settings = HookSettings(path=str(tmp_path), slurm_conf=str(tmp_path / "slurm.conf"))
    assert slurm.claim(settings, {}, "", programs={"sshd"}) is None
    for programs in (None, {"slurmd"}):
        with pytest.raises(CannotTell, match=complaint):
            slurm.claim(settings, {}, "", programs)
