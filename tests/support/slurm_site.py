"""The Slurm hooks, set up for a simulated node."""

import shlex

from programs import ROOT

HOOKS = ROOT / "slurm"


def in_job(job):
    """A process's cgroup."""
    return f"0::/system.slice/slurmstepd.scope/job_{job}/step_0/user/task_0"


def write_settings(file, node, **changes):
    """With no daemon, until a url is given. Timeouts are long, so that no test depends on speed."""
    settings = {
        "exporter": shlex.join(node.program),
        "url": "",
        "daemon_flags": shlex.join(node.paths()),
        "accept_demo": "yes",
        "boot_grace": 0,
        "check_timeout": 120,
        "prolog_timeout": 120,
        "probe_pause": 600,
        "leftover_wait": 1,
    }
    draft = file.with_suffix(".draft")  # A hook in the background may be reading the file.
    draft.write_text("".join(f"{k.replace('_', '-')} = {v}\n" for k, v in (settings | changes).items()))
    draft.replace(file)
