"""Compares the GPUs that a node shows with the GPUs that Slurm gives to jobs there."""

from __future__ import annotations

from gpu_health.model.status import Status
from gpu_health.slurm.slurm_conf import SlurmConf, count_gpus, is_nvidia_file
from gpu_health.status import findings
from gpu_health.status.devices import all_parts


def has_lost_all(status: Status, conf: SlurmConf) -> bool:
    """Says whether a node that shows no NVIDIA GPU should have some.

    Slurm's Gres does not say who made the GPUs, so something else must show that NVIDIA did. That can be gres.conf, or
    the daemon's expect.gpus. Nodes of several vendors may share a config file that sets expect.gpus. So that setting
    does not count where Slurm has no GPUs, another vendor's, or those of whichever vendor slurmd finds.
    """
    is_blind = not status["ready"] or any(condition["effect"] == "unknown" for condition in status["conditions"])
    if is_blind and not findings.has_condition(status, "gpu_missing"):
        return False
    if conf.has_nvidia_gpus is not None:
        return conf.has_nvidia_gpus
    return status["fit"] is False and conf.resources is not None and conf.autodetect != "full"


def is_short(status: Status, conf: SlurmConf) -> bool:
    """Says whether a node that shows some NVIDIA GPUs shows fewer than Slurm has."""
    gpus, wanted = status["gpus"], count_gpus(conf.resources)
    if not status["ready"] or conf.has_nvidia_gpus is False or not all(map(is_nvidia_file, conf.files)):
        return False
    # gres.conf names a card once for each of its MIG instances. Some sites also do that to share a card among jobs.
    if len(gpus) < min(wanted, len(set(conf.files))):
        return True
    if conf.files and not any(gpu["mig_enabled"] for gpu in gpus):
        return False
    # Slurm counts MIG instances as GPUs, and a GPU that does not answer hides its instances.
    may_hide_instances = any(gpu["state"] in ("unknown", "unavailable") for gpu in gpus)
    return not may_hide_instances and len(all_parts(gpus)) < wanted
