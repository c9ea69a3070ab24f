"""The demo: eight simulated GPUs that show the failures which the exporter is made to detect."""

from __future__ import annotations

import asyncio
import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path

from gpu_health.common.errors import UserError
from gpu_health.config.settings import Settings
from gpu_health.simulator import demo_past
from gpu_health.simulator.node import SimulatedNode

# These intervals are shorter than on a real node, so that the viewer soon sees something happen.
_SHORT_INTERVALS = {
    "poll_interval": 1,
    "poll_timeout": 2,
    "probe_interval": 10,
    "probe_timeout": 10,
    "probe_settle": 3,
    "fault_hold": 15,
}
_TRAINER, _NOTEBOOK, _SERVER = 31337, 24601, 27182
_POD = "7f3c2a10-5b1e-4c8d-9a42-0e6d1b2c3f45"


class Demo:
    """The simulated node of the demo, and the script of its failures."""

    def __init__(self, folder: Path) -> None:
        self.node = node = SimulatedNode(folder / "node")
        self._state = folder / "state"
        # `doctor --demo` examines this environment. It renumbers two GPUs, and has one entry that CUDA ignores.
        self.job_environment = {"CUDA_VISIBLE_DEVICES": "7,1,9"}
        node.configure(lively=True)
        node.process(_TRAINER, "python", "0::/system.slice/slurmstepd.scope/job_4711/step_0/user/task_0")
        node.process(_NOTEBOOK, "jupyter", "0::/system.slice/slurmstepd.scope/job_4698/step_batch/user/task_0")
        node.process(_SERVER, "tritonserver", f"0::/kubepods/burstable/pod{_POD}/{'0' * 64}")
        self._set_initial_state()

    def adapt(self, settings: Settings) -> Settings:
        """Returns the settings with the demo node's paths and shorter intervals.

        Intervals that the user set are kept.
        """
        defaults = {**_SHORT_INTERVALS, "state_dir": self._state}
        changes = {name: value for name, value in defaults.items() if name not in settings.model_fields_set}
        node = self.node
        return settings.model_copy(
            update=changes | {"kmsg_path": node.kmsg, "path_procfs": node.procfs, "path_sysfs": node.sysfs}
        )

    def with_past(self) -> Path:
        """Writes a week of history for the node, and returns the state folder that holds it."""
        demo_past.write(self._state, self.node, _POD)
        return self._state

    def past_of(self, node_name: str) -> Path:
        """Returns the state folder of a node on which the demo's jobs ran. `with_past` must have been called."""
        if node_name == demo_past.THIS_NODE:
            return self._state
        demo_past.write_neighbour(folder := self._state.with_name(node_name), self.node, node_name)
        return folder

    def for_qualify(self, settings: Settings) -> Settings:
        """Makes the node idle, with faults that only `qualify` finds, and returns the settings for testing it.

        The state folder is always replaced, because simulated results must never reach a real state folder.
        """
        node = self.node
        node.reboot()
        for slot in range(len(node.gpus)):
            node.repair(slot)
            node.read(slot, utilization=96)
        node.set(2, stuck_bit=[0x1A48, 5, 1])
        node.set(5, speed=0.62)
        node.read(5, clock_events=0x20, celsius=52, sm_mhz=1230, power_mw=20_000)
        demo_only = {"state_dir": self._state, "owners_pod_resources": None, "owners_job_mapping_dir": None}
        return settings.model_copy(update=demo_only | {"poll_timeout": 30, "probe_timeout": 30})

    def _set_initial_state(self) -> None:
        node = self.node
        node.run(0, _TRAINER, 61_440)
        node.read(0, utilization=94, clock_events=0x4)
        node.set(1, mode="exclusive_process", processes=[(_NOTEBOOK, 1800, None)])
        node.set(2, mig=True, readings={"nvlinks_up": 0})
        node.fail(4, cuCtxCreate=801)
        node.set(5, mig=True, instances=3, processes=[(_SERVER, 6000, 1)], readings={"nvlinks_up": 0})
        node.fail(6, cuCtxCreate=999)
        node.log(node.xid_line(6, 79, "GPU has fallen off the bus."))

    async def play(self) -> None:
        """Repeats the script of failures for ever."""
        while True:
            for seconds in self.one_round():
                await asyncio.sleep(seconds)

    def one_round(self) -> Iterator[float]:
        """Runs the script of failures once. Between two changes, it yields the number of seconds to wait."""
        node = self.node
        yield 2
        node.fail(3, nvml="hang")
        node.fail(6, nvml=15)
        yield 4
        node.xid(0, 13)
        yield 10
        node.run(7, _TRAINER, 81_200)
        node.read(7, utilization=96, clock_events=0x4)
        yield 12
        node.read(0, celsius=52, clock_events=0x48, sm_mhz=1110)
        yield 12
        node.log("watchdog: BUG: soft lockup - CPU#44 stuck for 23s! [nvidia-smi:18810]")
        node.set(1, processes=[])
        yield 10
        node.repair(7)
        node.read(7, ecc_uncorrected=2, remap_pending=1, recovery_action=1)
        node.xid(7, 95)
        node.set(2, instances=2)
        yield 20
        for slot in range(len(node.gpus)):
            node.repair(slot)
        node.reload_driver()
        yield 15
        self._set_initial_state()


@contextlib.contextmanager
def open_demo() -> Iterator[Demo]:
    """Creates the demo in a temporary folder, and removes the folder afterwards."""
    try:
        folder = tempfile.TemporaryDirectory(prefix="gpu-health-demo-", ignore_cleanup_errors=True)
    except OSError:
        raise UserError("the demo can't create a temporary folder; set TMPDIR to a writable folder") from None
    with folder as path:
        yield Demo(Path(path))
