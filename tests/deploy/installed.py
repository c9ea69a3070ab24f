"""What must hold of the exporter in a system's root folder, whichever way it got there."""

import json
import re
import shlex

from deploying import NAME, attempt, contained, metrics_with, run, started

from daemon_process import free_port
from programs import ROOT

ENVIRONMENT = {"PATH": "/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"}
CONFIG = f"etc/{NAME}/config.yml"
ENABLED = f"etc/systemd/system/multi-user.target.wants/{NAME}.service"
NOBODY = ["setpriv", "--reuid=nobody", "--regid=nogroup", "--clear-groups"]


def inside(root):
    return [*contained(), f"--root={root}"]


def offline(root, *command):
    return run(*inside(root), "--net", *command, env=ENVIRONMENT)


def assert_the_demos_doctor_works(*command, env=ENVIRONMENT, **options):
    """That takes both kinds of child, with their libraries."""
    result = attempt(*command, "doctor", "--demo", "--format=json", env=env, **options)
    assert result.stderr == ""
    assert json.loads(result.stdout)["devices"][0]["result"] == "works"


def assert_it_has_what_the_manual_names(folder):
    """Whoever installs from a package has no clone."""
    manual = "".join((ROOT / f"docs/{page}.md").read_text() for page in ("alerts", "dashboards", "schedulers"))
    named = re.findall(r"[` ]((?:grafana|node-problem-detector|prometheus|slurm)/[\w./*-]+)", manual)
    assert len(named) > 4
    assert [path for path in named if not list(folder.glob(path))] == []


def assert_hooks_start_the_exporter(root, folder):
    """Only the exporter itself can find this mistake."""
    (root / "etc" / NAME).mkdir(exist_ok=True)
    (root / f"etc/{NAME}/slurm-hooks.conf").write_text("resume = maybe\n")
    (root / "var/lib" / NAME).mkdir()
    for hook in ("prolog", "epilog", "healthcheck"):
        offline(root, "env", "-i", "SLURMD_NODENAME=n1", "SLURM_JOB_GPUS=0", f"{folder}/{hook}")
        assert "resume: expected yes or no" in (root / f"var/lib/{NAME}/slurm-{hook}.trouble").read_text()


def assert_it_runs_as_the_unit_would(root, log):
    (unit, *_) = [*root.glob(f"etc/systemd/system/{NAME}.service"), root / f"lib/systemd/system/{NAME}.service"]
    (command,) = [line.partition("=")[2] for line in unit.read_text().splitlines() if line.startswith("ExecStart=")]
    offline(root, "install", "-d", "-o", NAME, "-g", NAME, f"/var/lib/{NAME}")  # StateDirectory
    (root / "tmp/kmsg").touch()
    user = ["setpriv", f"--reuid={NAME}", f"--regid={NAME}", "--init-groups", "--no-new-privs"]
    port = free_port()
    flags = [f"--web.listen-address=127.0.0.1:{port}", "--kmsg.path=/tmp/kmsg"]
    with started([*inside(root), *user, *shlex.split(command), *flags], log, port, env=ENVIRONMENT) as exporter:
        # Only the NVML child can find this out, so it has found its libraries.
        metrics_with(exporter, 'reason="driver_not_loaded"')
        metrics_with(exporter, 'gpu_exporter_source_up{source="state"} 1')

        offline(root, NAME, "pause", "--for", "10m")
        metrics_with(exporter, 'reason="paused"')
        offline(root, NAME, "resume")
        metrics_with(exporter, 'reason="driver_not_loaded"')
        offline(root, NAME, "clear")
        assert attempt(*inside(root), *NOBODY, NAME, "clear", env=ENVIRONMENT).returncode == 1
