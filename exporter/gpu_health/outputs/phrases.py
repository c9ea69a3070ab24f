"""Turns parts of the status document into short phrases, for both the status page and the terminal."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from gpu_health.common.text import counted, describe_owner, describe_process, duration, listed, parse_time, size
from gpu_health.model.facts import Skip
from gpu_health.model.qualification import describe_speeds
from gpu_health.model.slurm_report import RepairStage
from gpu_health.model.status import DeviceStatus, GpuNames, GpuStatus, Status, gpu_label

HIDDEN_PROCESSES = (
    "The host's processes can't be seen, so jobs show only as memory in use. A container needs --pid host, or hostPID."
)
_SKIPPED: dict[Skip, str] = {
    "exclusive": "skipped (exclusive)",
    "in_use": "skipped (in use)",
    "settling": "skipped (settling)",
    "unavailable": "skipped",
    "paused": "paused",
    "killed": "cut short",
}
_REPAIR_STAGES: dict[RepairStage, str] = {
    "waiting": "The Slurm hooks are waiting to repair this node.",
    "resetting": "The Slurm hooks are resetting a GPU to repair this node.",
    "rebooting": "The Slurm hooks have asked Slurm for a reboot to repair this node.",
    "checking": "The Slurm hooks are checking whether their repair of this node has worked.",
    "gave_up": "The Slurm hooks gave up their repair of this node, so an admin must decide.",
}
_NO_PROOF_REASONS: dict[Skip, str] = {
    "exclusive": "exclusive mode",
    "in_use": "in use",
    "settling": "settling",
    "unavailable": "can't be probed",
    "paused": "paused",
    "killed": "probe cut short",
}


def gpu_name(gpu: GpuNames) -> str:
    return f"GPU {gpu_label(gpu)}"


def memory(device: DeviceStatus) -> str:
    sizes = device["memory"]
    return f"{size(sizes['used_bytes'])} of {size(sizes['total_bytes'])}" if sizes else ""


def users(device: DeviceStatus, most: int = 4) -> str:
    """Lists the device's users: a qualify run and the processes. With no process, lists the jobs and pods given it."""
    processes = [describe_process(process, process["pid"]) for process in device["processes"]]
    given = [f"given to {describe_owner(owner)}" for owner in device["allocations"]]
    unseen = ["a process that can't be seen"] if device["unexplained_memory_bytes"] else []
    qualify = ["qualify"] if any(found["reason"] == "qualifying" for found in device["conditions"]) else []
    return listed(qualify + (processes or unseen + given), most)


def probe(device: DeviceStatus) -> str:
    """Describes the result of the device's last probe."""
    if not (record := device["probe"]):
        return ""
    if error := record["error"]:
        return f"failed in {error['phase']}: {error['error']}"
    if skipped := record["skipped"]:
        return _SKIPPED.get(skipped, skipped)
    return "passed" if record["success"] else ""


def probes(gpu: GpuStatus) -> str:
    """Describes the last probe of the GPU, or counts the results of its MIG instances."""
    outcomes = Counter(map(probe, gpu["mig_instances"]))
    return ", ".join(f"{count} {outcome}" for outcome, count in outcomes.items() if outcome) or probe(gpu)


def age(time: str, status: Status) -> str:
    return duration(max(0, parse_time(status["time"]) - parse_time(time)))


def proof(device: DeviceStatus, status: Status) -> str:
    """Says how long ago a new context was last known to work, or why that has never been shown."""
    if found := device["proof"]:
        return f"{found['by']}, {age(found['time'], status)} ago"
    if not (record := device["probe"]):
        return "never (not probed)"
    if record["error"]:
        return "never (probes fail)"
    if skipped := record["skipped"] or (device["state"] == "unavailable" and "unavailable"):
        return f"never ({_NO_PROOF_REASONS.get(skipped, 'skipped')})"
    return "never (not probed yet)"


def qualified(device: DeviceStatus, status: Status) -> str:
    """Describes the device's last qualify run."""
    if not (result := device["qualify"]):
        return ""
    outcome = "can't tell" if result["outcome"] == "cant_tell" else result["outcome"]
    return ": ".join(filter(None, [f"{outcome}, {age(result['time'], status)} ago", describe_speeds(result["speeds"])]))


def gpu_proof(gpu: GpuStatus, status: Status) -> str:
    """Says how long ago a new context last worked on the GPU, as `proof` does.

    If only the GPU's MIG instances can show that, describes the first instance.
    """
    return proof(gpu if gpu["proof"] or not gpu["mig_instances"] else gpu["mig_instances"][0], status)


def mode(gpu: GpuStatus) -> str:
    mig = f"MIG, {counted(len(gpu['mig_instances']), 'instance')}" if gpu["mig_enabled"] else ""
    compute = (gpu["compute_mode"] or "").replace("_", "-")
    return ", ".join(filter(None, [mig, "" if mig and compute == "default" else compute]))


def _hides_its_jobs(gpu: GpuStatus) -> bool:
    """Says whether probes skip the GPU because the driver does not show who uses its memory."""
    is_skipped = gpu["probe"] is not None and gpu["probe"]["skipped"] == "unavailable"
    return is_skipped and bool(gpu["available"]) and not gpu["mig_enabled"] and gpu["unexplained_memory_bytes"] is None


def _slurm_notes(status: Status) -> Iterator[str]:
    """Yields what the Slurm hooks have done with the node."""
    if not (slurm := status.get("slurm")):
        return
    if drained := slurm["drained_since"]:
        since = slurm["waiting_since"]
        waiting = f", and it has waited for an admin for {age(since, status)}" if since else ""
        yield f"The Slurm hooks drained this node {age(drained, status)} ago{waiting}. Run sinfo -R to see why."
    if (stage := slurm.get("repair_stage")) in _REPAIR_STAGES:
        yield _REPAIR_STAGES[stage]
    if slurm["over_drain_limit"]:
        yield "The Slurm hooks have not drained this node, because their drain-limit is reached. Jobs still start here."
    if slurm["dry_run"]:
        yield "The Slurm hooks are in a dry run, so they drain no node and stop no job."


def notes(status: Status) -> list[str]:
    """Returns the notes that a reader needs before trusting the rest of the report."""
    down = {name: source["detail"] for name, source in status["sources"].items() if not source["up"]}
    paused = [gpu_label(gpu) for gpu in status["gpus"] if gpu["probes_paused"]]
    unprobed = [gpu_label(gpu) for gpu in status["gpus"] if _hides_its_jobs(gpu)]
    applies_by_note = {
        "This is a demo: the GPUs are simulated.": status["demo"],
        "The exporter is still waiting for the driver's first answers.": not status["ready"],
        HIDDEN_PROCESSES: not status["sees_host_processes"] and "diagnosis" not in status,
        "The setting owners.hide is on, so no process, job or pod is named.": status.get("hides_owners"),
        "Probes are paused.": status["probes_paused"],
        f"Probes are paused on GPU {listed(paused, most=8)}.": paused and not status["probes_paused"],
        f"GPU {listed(unprobed, most=8)} can't be probed: the driver doesn't show who uses its memory, as on WSL2, "
        "so a job may be running on it.": unprobed,
    }
    return [
        *(note for note, applies in applies_by_note.items() if applies),
        *_slurm_notes(status),
        *(f"The data source {name} is down: {detail}" for name, detail in down.items()),
    ]
