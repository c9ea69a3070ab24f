"""The settings that affect a verdict. A field that has the name of a setting gets that setting's value."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from gpu_health.model.facts import STARTUP_FACTOR, ComputeMode, Severity
from gpu_health.model.reasons import Action, Effect, ReasonName


@dataclass(frozen=True)
class Policy:
    poll_interval: float = 5
    poll_timeout: float = 30
    probe_interval: float = 300  # 0 turns probes off
    probe_timeout: float = 30
    probe_settle: float = 60
    probe_exclusive: bool = False
    probe_in_use: bool = False
    fault_hold: float = 600
    xid_severity: Mapping[int, Severity] = field(default_factory=dict)
    condition_effect: Mapping[ReasonName, Effect] = field(default_factory=dict)
    condition_action: Mapping[ReasonName, Action] = field(default_factory=dict)
    expect_gpus: int | None = None
    expect_nvlinks: int | None = None
    expect_compute_mode: ComputeMode | None = None
    expect_mig: Literal["enabled", "disabled"] | None = None
    state_flag: str = ""  # the --state.dir flag that a fix's commands need to find this daemon; empty for the default

    out_of_time: bool = False  # a command must answer now, and can't wait for a hang to be confirmed

    @property
    def probes(self) -> bool:
        return self.probe_interval > 0

    @property
    def first_call_timeout(self) -> float:
        return self.poll_timeout * (1 if self.out_of_time else STARTUP_FACTOR)

    @property
    def stale_after(self) -> float:
        return self.poll_interval + self.poll_timeout
