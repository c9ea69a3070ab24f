"""Builds `doctor`'s JSON document, and writes that document as a text report.

The document is the status document, limited to one user's devices, with some extra keys. The report is written for a
user who has no root access and only an error message.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from typing_extensions import TypedDict

from gpu_health.doctor import pytorch_rules, recent_xids
from gpu_health.doctor.conclusion import Conclusion
from gpu_health.doctor.job_log import ReportedErrors
from gpu_health.doctor.observations import Environment, TensorTry, Torch, VisibleDevice
from gpu_health.model.reasons import ReasonName
from gpu_health.model.snapshot import Snapshot
from gpu_health.model.status import Status, StepStatus
from gpu_health.model.verdicts import as_one_line
from gpu_health.monitor import changes
from gpu_health.outputs import phrases, status_document, terminal

_MAX_XIDS = 10


class CudaDeviceStatus(TypedDict):
    cuda: int
    gpu: int | None
    uuid: str
    result: str


class TensorStatus(TypedDict):
    cuda: int
    result: str  # "works", "failed", "timed_out" or "not_tried"
    error: str


class TorchStatus(TypedDict):
    python: str
    version: str
    cuda_version: str
    count: int
    available: bool
    problem: str
    timed_out: bool
    start_error: str
    architectures: list[str]
    tensors: list[TensorStatus]


class DiagnosisStatus(TypedDict):
    works: bool
    proven: bool
    cause: str
    reason: ReasonName | None
    next_step: str
    steps: list[StepStatus]
    advice: list[str]
    for_admin: list[str]
    errors: list[str]  # the names of the errors found by --error and --log, the cause first
    survived: list[str]  # those among `errors` that the job outlived
    from_log_only: bool  # whether the answer is only about the given text, because this machine has no GPU to try


class DoctorStatus(Status):
    """The JSON document that `doctor` prints.

    Other programs read it, so a key may be added, but never removed or changed.
    """

    environment: dict[str, str]
    devices: list[CudaDeviceStatus]
    torch: TorchStatus | None
    diagnosis: DiagnosisStatus


def document(
    snapshot: Snapshot,
    seen: Environment,
    reported: ReportedErrors | None,
    conclusion: Conclusion,
    host: str,
    demo: bool,
) -> DoctorStatus:
    common = _status_for_user(snapshot, seen, demo)
    job = f", Slurm job {seen.variables['SLURM_JOB_ID']}" if "SLURM_JOB_ID" in seen.variables else ""
    heading = f"On {host} at {common['time']} (driver {common['driver']['version'] or 'unknown'}{job}):"
    answer = conclusion.answer
    return {
        **common,
        "environment": {**seen.variables, "libcuda": seen.library},
        "devices": list(map(_device, seen.devices)),
        "torch": _torch(seen.torch) if seen.torch else None,
        "diagnosis": {
            "works": conclusion.works,
            "proven": conclusion.proven,
            "cause": answer.cause,
            "reason": answer.reason,
            "next_step": as_one_line(answer.steps),
            "steps": list(map(status_document.step_status, answer.steps)),
            "advice": list(conclusion.advice),
            "for_admin": [heading, *conclusion.for_admin] if conclusion.for_admin else [],
            "errors": [error.name for error in reported.all_errors] if reported else [],
            "survived": [error.name for error in reported.survived] if reported else [],
            "from_log_only": conclusion.from_log_only,
        },
    }


def _status_for_user(snapshot: Snapshot, seen: Environment, demo: bool) -> Status:
    """Returns the status document without other users' GPUs and MIG instances, and with an empty `sources` key."""
    all_xids = changes.recent_xids(gpu.gpu for gpu in snapshot.verdict.gpus)
    events = tuple(event for event in all_xids if snapshot.unix - event.unix < recent_xids.SHOWN_FOR)
    facts = replace(snapshot.facts, sources={})
    common = status_document.document(
        Snapshot(facts, snapshot.verdict, snapshot.at, snapshot.unix, recent_xids=events), demo
    )
    own_instances = {device.uuid for device in seen.devices if device.target}
    for gpu in common["gpus"]:
        if gpu["mig_instances"]:
            gpu["mig_instances"] = [mig for mig in gpu["mig_instances"] if mig["mig_uuid"] in own_instances]
            gpu["processes"] = [process for mig in gpu["mig_instances"] for process in mig["processes"]]
    return common


def _device(device: VisibleDevice) -> CudaDeviceStatus:
    failure, result = device.failure, "works" if device.tried else "not tried"
    if failure:
        result = "not tried" if failure.error == "not_started" else f"failed in {failure.phase}: {failure.error}"
    return {"cuda": device.cuda, "gpu": device.gpu.index if device.gpu else None, "uuid": device.uuid, "result": result}


def _torch(torch: Torch) -> TorchStatus:
    return {
        "python": torch.python,
        "version": torch.version,
        "cuda_version": torch.cuda_version,
        "count": torch.count,
        "available": torch.available,
        "problem": torch.problem,
        "timed_out": torch.timed_out,
        "start_error": torch.start_error,
        "architectures": list(torch.architectures),
        "tensors": list(map(_tensor, torch.tensors)),
    }


def _tensor(tried: TensorTry) -> TensorStatus:
    result = "not_tried" if pytorch_rules.was_crowded_out(tried) else tried.result
    return {"cuda": tried.cuda, "result": result, "error": tried.error}


def report(status: DoctorStatus) -> Iterator[str]:
    """Yields the lines of the text report."""
    diagnosis = status["diagnosis"]
    if diagnosis["from_log_only"]:
        yield from map(terminal.paragraph, diagnosis["advice"])
        yield from _conclusion(diagnosis)
        return
    yield from _environment(status)
    yield from _devices(status)
    yield from terminal.findings(status, with_fixes=False)
    if xids := status["recent_xids"][:_MAX_XIDS]:
        yield "\nRecent Xids on your GPUs:"
        for xid in xids:
            age = phrases.age(xid["time"], status)
            yield terminal.line(f"  {phrases.gpu_name(xid)}, {age} ago, {xid['summary']}. {xid['detail']}")
    if advice := [*phrases.notes(status), *diagnosis["advice"]]:
        yield ""
        yield from map(terminal.paragraph, advice)
    if diagnosis["for_admin"]:
        yield "\nTo send to your admin:"
        yield from (f"  {terminal.line(line)}" for line in diagnosis["for_admin"])
    if diagnosis["reason"]:
        yield f"\nTo learn more, run: gpu-health-exporter explain {diagnosis['reason']}"
    yield ""
    yield from _conclusion(diagnosis)


def _environment(status: DoctorStatus) -> Iterator[str]:
    for name, value in status["environment"].items():
        if value or name != "libcuda":
            yield terminal.line(f"{name}: {value!r}")
    if "CUDA_VISIBLE_DEVICES" not in status["environment"]:
        yield "CUDA_VISIBLE_DEVICES is not set."
    if torch := status["torch"]:
        yield terminal.line(f"PyTorch: {torch['version'] or torch['problem']} ({torch['python']})")
        for tensor in torch["tensors"]:
            result = ": ".join(filter(None, (tensor["result"].replace("_", " "), tensor["error"])))
            yield terminal.line(f"PyTorch's test tensor on cuda:{tensor['cuda']}: {result}")
        if torch["available"] and not torch["tensors"]:
            yield "PyTorch's test tensor was not tried on any device."


def _devices(status: DoctorStatus) -> Iterator[str]:
    modes = {gpu["gpu"]: phrases.mode(gpu) for gpu in status["gpus"]}
    if rows := [
        (f"cuda:{device['cuda']}", device["gpu"], device["uuid"], modes.get(device["gpu"]), device["result"])
        for device in status["devices"]
    ]:
        yield ""
        yield from terminal.table(("DEVICE", "GPU", "UUID", "MODE", "TEST KERNEL"), rows)


def _conclusion(diagnosis: DiagnosisStatus) -> Iterator[str]:
    if diagnosis["reason"] == "paused":
        yield terminal.paint("doctor can't tell now whether CUDA works here.", "unknown")
    elif diagnosis["from_log_only"]:
        yield terminal.paint("No GPU can be tried here, so this answer comes only from your text.", "unknown")
    elif not diagnosis["works"]:
        yield terminal.paint("CUDA work would fail here.", "unavailable")
    elif diagnosis["proven"]:
        yield terminal.paint("CUDA works here.", "ready")
    else:
        yield terminal.paint("CUDA starts here, but not every device could be tried.", "unknown")
    is_plain = diagnosis["works"] or diagnosis["from_log_only"]
    yield terminal.paragraph(diagnosis["cause"] if is_plain else f"Cause: {diagnosis['cause']}")
    # This line is never wrapped, so that its command can be pasted.
    yield terminal.line(f"Next step: {diagnosis['next_step']}")
