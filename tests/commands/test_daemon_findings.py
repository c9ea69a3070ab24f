"""What the daemon knows can be read from its state folder, for as long as it holds and the daemon runs."""

import signal

from gpu_health.state import daemon_findings
from gpu_health.state.folder import StateFolder
from rig import becomes


def test_findings_come_and_go(node):
    def reasons():
        gpus = daemon_findings.read(StateFolder(node.state)).gpus
        return [[found.reason for found in gpu.conditions] for gpu in gpus]

    node.set(1, mode="prohibited")
    exporter = node.start("--probe.interval=0")
    becomes(reasons, [[], ["compute_prohibited"]])
    assert (node.state / "findings.json").stat().st_mode & 0o777 == 0o644
    node.set(1, mode="default")
    becomes(reasons, [])
    node.set(0, mode="prohibited")
    becomes(reasons, [["compute_prohibited"], []])
    exporter.stop(signal.SIGKILL)
    assert reasons() == []
