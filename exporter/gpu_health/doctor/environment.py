"""Reads what can keep a process from its GPUs: variables, device files, an MPS pipe, limits and the scheduler."""

from __future__ import annotations

import os
import pwd
import resource
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path

from gpu_health.common.files import read_text
from gpu_health.common.text import printable
from gpu_health.doctor.observations import DEFAULT_MPS_PIPE, Environment, FileProblem, Limit, LimitName, Scheduler
from gpu_health.sources import host
from gpu_health.sources.pci import PciScanner

_VARIABLES = (
    "CUDA_VISIBLE_DEVICES",
    "CUDA_DEVICE_ORDER",
    "CUDA_MPS_PIPE_DIRECTORY",
    "NVIDIA_VISIBLE_DEVICES",
    "NVIDIA_DRIVER_CAPABILITIES",
    "SLURM_JOB_ID",
)
_JOB_VARIABLES = {
    "SLURM_JOB_ID": "Slurm",
    "PBS_JOBID": "PBS",
    "LSB_JOBID": "LSF",
    "SGE_TASK_ID": "Grid Engine",
    "FLUX_JOB_ID": "Flux",
    "_CONDOR_JOB_AD": "HTCondor",
}
_LAUNCH_COMMANDS = ("srun --gpus=1 --pty bash", "bsub -Is -gpu num=1 bash")
# Each resource limit, with the lowest value that counts as harmless. CUDA reserves far more address space than the
# machine has memory.
_LIMITS: dict[LimitName, tuple[int, int]] = {
    "address space": (resource.RLIMIT_AS, 2**47),
    "data size": (resource.RLIMIT_DATA, 2**36),
    "open files": (resource.RLIMIT_NOFILE, 256),
    "processes": (resource.RLIMIT_NPROC, 256),
}


def read(variables: Mapping[str, str], procfs: Path, sysfs: Path, asked: int | None) -> Environment:
    """Returns everything about the environment that can be known without starting CUDA."""
    pipe, is_stale = mps_pipe(variables)
    return Environment(
        {name: variables[name] for name in _VARIABLES if name in variables},
        mps_pipe=pipe,
        mps_is_stale=is_stale,
        asked=asked,
        scheduler=scheduler(variables, host.in_slurm_job(procfs)),
        limits=low_limits(),
        bus=PciScanner(sysfs).scan(),
        user=_user_name(),
    )


def _user_name() -> str:
    try:
        return printable(pwd.getpwuid(os.getuid()).pw_name)
    except KeyError:
        return ""


def scheduler(variables: Mapping[str, str], in_slurm_cgroup: bool) -> Scheduler:
    names = (name for variable, name in _JOB_VARIABLES.items() if variables.get(variable))
    name = "Slurm" if in_slurm_cgroup else next(names, "")
    path = variables.get("PATH", "")
    return Scheduler(
        name,
        name == "Slurm" and not in_slurm_cgroup and "SLURMD_NODENAME" not in variables,
        next((command for command in _LAUNCH_COMMANDS if shutil.which(command.split()[0], path=path)), ""),
    )


def low_limits() -> dict[LimitName, Limit]:
    """Returns the resource limits of this process that are low enough to break CUDA."""
    found = {}
    for name, (number, harmless) in _LIMITS.items():
        soft, hard = resource.getrlimit(number)
        if 0 <= soft < harmless:
            found[name] = Limit(soft, not 0 <= hard < harmless)
    return found


def device_file_problems(minors: Iterable[int], folder: Path = Path("/dev")) -> tuple[FileProblem, ...]:
    """Returns the NVIDIA device files that are missing, or that this process may not open."""
    if (folder / "dxg").exists():  # WSL2 has /dev/dxg, and no /dev/nvidia* files.
        return ()
    paths = [folder / name for name in ("nvidiactl", "nvidia-uvm", *(f"nvidia{minor}" for minor in minors))]
    return tuple(FileProblem(str(path), path.exists()) for path in paths if not os.access(path, os.R_OK | os.W_OK))


def mps_pipe(variables: Mapping[str, str]) -> tuple[str, bool]:
    """Returns a text that names the MPS pipe folder and the pipe's owner, and whether the MPS daemon is gone.

    Returns ("", False) if there is no pipe.
    """
    folder = variables.get("CUDA_MPS_PIPE_DIRECTORY", DEFAULT_MPS_PIPE)
    try:
        owner = os.lstat(f"{folder}/control").st_uid
    except OSError:
        return "", False
    pid = read_text(f"{folder}/nvidia-cuda-mps-control.pid").strip()
    return f"{printable(folder)} (owned by uid {owner})", not (pid.isdecimal() and os.path.exists(f"/proc/{pid}"))
