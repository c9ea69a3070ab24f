"""What the facts mean: conditions, and the states that follow from them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple, get_args

from gpu_health.model.facts import Excuse, Gpu, MigInstance, Poll
from gpu_health.model.reasons import REASONS, Action, Effect, Reason, ReasonName

State = Literal["unavailable", "unknown", "degraded", "busy", "ready"]
STATES: tuple[State, ...] = get_args(State)  # worst first


class Step(NamedTuple):
    """One step of a fix. Its text has no full stop, and its command runs as pasted."""

    text: str
    command: str = ""


def as_one_line(steps: tuple[Step, ...]) -> str:
    """Nothing follows the last command, so that it can be copied to the end of the line."""
    *first, last = steps
    sentences = [f"{text} ({command})." if command else f"{text}." for text, command in first]
    return " ".join([*sentences, f"{last.text}: {last.command}" if last.command else f"{last.text}."])


@dataclass(frozen=True)
class Condition:
    reason: ReasonName
    effect: Effect
    action: Action
    message: str
    steps: tuple[Step, ...]
    since: float | None = None  # None until the monitor has dated it
    site_action: Action | None = None  # from the setting `condition.action`

    @property
    def final_action(self) -> Action:
        """The action that users see, and that decides fitness. Rules use `action`, which says what the fix does."""
        return self.site_action or self.action

    @property
    def traits(self) -> Reason:
        return REASONS[self.reason]

    @property
    def fix(self) -> str:
        return as_one_line(self.steps)

    @property
    def runbook(self) -> str:
        return f"docs/runbooks/{self.reason}.md"


@dataclass(frozen=True)
class InstanceVerdict:
    instance: MigInstance
    state: State
    available: bool | None
    conditions: tuple[Condition, ...]


@dataclass(frozen=True)
class GpuVerdict:
    gpu: Gpu
    state: State
    available: bool | None
    conditions: tuple[Condition, ...]
    poll: Poll | None  # None if it is stale
    instances: tuple[InstanceVerdict, ...] = ()
    excuse: Excuse | None = None  # for any probe of it that fails


@dataclass(frozen=True)
class Verdict:
    conditions: tuple[Condition, ...]
    gpus: tuple[GpuVerdict, ...]
    driver_up: bool | None
    devices: Mapping[str, int]  # by who sees them
    expects_gpus: bool = False  # a setting, the history or NVML's count says that the node should have GPUs


def condition(
    reason: ReasonName,
    message: str,
    step: Step,
    *more_steps: Step,
    action: Action | None = None,
    since: float | None = None,
) -> Condition:
    """A condition with its reason's effect, and its usual action unless the rule knows better."""
    usual = REASONS[reason]
    return Condition(reason, usual.effect, action or usual.action, message, (step, *more_steps), since)
