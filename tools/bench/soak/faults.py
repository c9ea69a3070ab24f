"""The faults that the soak causes on the node, each with the verdict that the manual promises for it."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from gpu_health.simulator.node import Fault as CallFault
from tools.bench.soak.page import Seen
from tools.bench.soak.stage import JOB, Stage

Act = Callable[[Stage, int], None]  # a function that acts on the GPU in the given slot


@dataclass(frozen=True)
class Fault:
    """One kind of fault: how to begin it, what the metrics must then show, and how to end it."""

    name: str
    begin: Act
    seen: Seen | None  # None if the GPU must disappear from the metrics
    end: Act = lambda stage, slot: None  # what to do at the end, in addition to repairing the GPU
    node_wide: bool = False
    bans_contexts: bool = False
    on_instance: int | None = None  # the only MIG instance on which contexts are banned
    # Whether the fault ends by itself. The verdict on such a fault can't be checked a second time.
    ends_by_itself: bool = False
    kills: str = ""  # the process that may die of the fault
    hardware_reason: str = ""  # the fault's reason, if the fault may count as a hardware fault of the card


def _set(**changes: object) -> Act:
    return lambda stage, slot: stage.node.set(slot, **changes)


def _fail(**calls: CallFault) -> Act:
    return lambda stage, slot: stage.node.fail(slot, **calls)


def _everywhere(name: str, calls: Mapping[str, CallFault], verdict: str, kills: str = "") -> Fault:
    """Returns a fault in which these calls fail on every GPU."""
    return Fault(
        name,
        lambda stage, _: stage.node.fail(None, **calls),
        Seen(verdict),
        lambda stage, _: stage.node.configure(faults={}),
        node_wide=True,
        kills=kills,
    )


def _job_during_cuinit(stage: Stage, slot: int) -> None:
    since = time.monotonic()
    stage.node.fail(slot, cuInit="hang")
    stage.wait(
        lambda: any(each["at"] > since for each in stage.node.journal("hang", gpu=slot, call="cuInit")),
        "a probe to start",
    )
    stage.node.run(slot, JOB, 9000)
    stage.ban(slot, None, "a job that started during cuInit")
    stage.node.fail(slot, cuInit=None)


def _junk_readings(stage: Stage, slot: int) -> None:
    junk = dict.fromkeys(("celsius", "utilization", "power_mw", "sm_mhz", "pstate"), 2**32 - 1)
    stage.node.set(slot, readings=junk, name='H100 \udcff"\\\n{')


def _recover(stage: Stage, slot: int) -> None:
    """Usually reloads the driver. Without a reload, the exporter keeps the fault until `fault.hold` has passed."""
    if stage.random.random() < 0.7:
        # A probe that began before the repair may still report a wrong result. That fault lasts for `fault.hold`.
        stage.node.reload_driver()


_JOB = [(JOB, 9000, None)]
_PROBE_FAILED = Seen("unavailable probe_failed")
_QUERY_FAILED = Seen("unknown query_failed")
_LOST = Seen("unavailable gpu_lost")

# fmt: off
FAULTS = (
    Fault("NVML hangs on a GPU", _fail(nvmlDeviceGetMemoryInfo="hang"), Seen("unavailable driver_hung")),
    _everywhere("NVML hangs on every GPU", {"nvml": "hang"}, "unavailable driver_hung", kills="worker"),
    Fault("NVML crashes", _fail(nvmlDeviceGetMemoryInfo="crash"), _QUERY_FAILED, kills="worker"),
    Fault("NVML gives an unknown error", _fail(nvml=31337), _QUERY_FAILED),
    Fault("every NVML and CUDA call fails on a GPU", _fail(nvml=999, cuda=999), _LOST, hardware_reason="gpu_lost"),
    _everywhere("the libraries are upgraded", {"nvmlInitWithFlags": 18, "cuInit": 803}, "unavailable driver_mismatch",
                kills="worker"),
    Fault("NVML gives junk readings", _junk_readings, Seen()),
    Fault("NVML prints junk", _fail(nvmlDeviceGetComputeMode="babble"), Seen()),
    _everywhere("the driver is unloaded", {"nvml": 9}, "unavailable driver_not_loaded", kills="worker"),
    Fault("CUDA hangs", _fail(cuCtxSynchronize="hang"), _PROBE_FAILED),
    Fault("CUDA crashes", _fail(cuCtxCreate="crash"), _PROBE_FAILED),
    Fault("CUDA gives an unknown error", _fail(cuMemAlloc=31337), _PROBE_FAILED),
    Fault("CUDA gives a wrong result", _set(flips_a_bit=True), _PROBE_FAILED, _recover, hardware_reason="probe_failed"),
    Fault("CUDA prints junk", _fail(cuda="babble"), Seen()),
    _everywhere("CUDA can't start", {"cuInit": 999}, "unavailable cuda_init_failed"),
    Fault("a GPU is lost", _fail(nvml=15), _LOST, hardware_reason="gpu_lost"),
    Fault("a GPU leaves the bus", _set(listed=False, on_bus=False), _LOST, hardware_reason="gpu_lost"),
    Fault("a GPU is passed to a virtual machine", _set(listed=False, pci_driver="vfio-pci"), None),
    Fault("MIG without instances", _set(mig=True), Seen("unavailable mig_no_instances"), bans_contexts=True),
    Fault("MIG instances, one with a job", _set(mig=True, instances=3, processes=[(JOB, 2000, 1)]),
          Seen(processes=1, instances=3), bans_contexts=True, on_instance=1),
    Fault("a job", _set(processes=_JOB), Seen(processes=1), bans_contexts=True),
    Fault("a job starts during cuInit", _job_during_cuinit, Seen(processes=1), bans_contexts=True),
    Fault("an unlisted job fills the memory", _set(leaked_mib=81300), Seen("busy memory_full"),
          bans_contexts=True),
    Fault("exclusive mode", _set(mode="exclusive_process"), Seen("ready exclusive_mode"), bans_contexts=True),
    Fault("exclusive mode with a job", _set(mode="exclusive_process", processes=_JOB),
          Seen("busy exclusive_held exclusive_mode", processes=1), bans_contexts=True),
    Fault("prohibited mode", _set(mode="prohibited"), Seen("unavailable compute_prohibited"),
          bans_contexts=True),
    Fault("a critical Xid", lambda stage, slot: stage.xid(slot, 119), Seen("unavailable xid_fault"), _recover,
          ends_by_itself=True, hardware_reason="xid_fault"),
)
# fmt: on
