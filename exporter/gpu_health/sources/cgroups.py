"""Which Slurm job or pod a cgroup belongs to."""

import re
from pathlib import Path

from gpu_health.sources.files import read_text

# Matched anywhere in a path: nesting and cgroup namespaces add prefixes.
_SLURM_JOB = re.compile(
    r"/slurm[^/\n]*/uid_\d+/job_(\d{1,12})(?![^/\n])"  # cgroup v1
    r"|slurmstepd[^/\n]*/job_(\d{1,12})(?![^/\n])"  # v2
    r"|slurmstepd[^/\n]*/(s[0-9A-Z]{13})(?![^/\n])"  # v2 from 26.05, where a SLUID stands for the job
    r"|/\.\./job_(\d{1,12})/step_"  # v2, seen from another job's cgroup namespace
)
_POD = re.compile(r"[/-]pod([0-9a-f]{8}(?:[-_][0-9a-f]{4}){3}[-_][0-9a-f]{12}|[0-9a-f]{32})(?![0-9a-f])")


def parse_cgroup(text: str) -> tuple[str, str]:
    """The Slurm job and the pod's uid, each empty if there is none."""
    job, pod = _SLURM_JOB.search(text), _POD.search(text)
    return job[job.lastindex or 0] if job else "", pod[1].replace("_", "-") if pod else ""


def own_slurm_job(procfs: Path) -> str:
    """The one that we ourselves run in; empty if there is none."""
    return parse_cgroup(read_text(procfs / "self/cgroup"))[0]


def in_slurm_job(procfs: Path) -> bool:
    return bool(own_slurm_job(procfs))
