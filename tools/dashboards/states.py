"""One colour for each state, and the numbers that stand for states where a panel needs a value."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple, get_args

from grafana_foundation_sdk.models.dashboard import ValueMap, ValueMappingResult

from gpu_health.model.reasons import Effect

GREY = "#8e8e8e"
TEAL = "#2aa198"

# Mildest first. An effect has the colour of the state that it causes.
COLOURS = {
    "notice": GREY,
    "ready": "green",
    "busy": "blue",
    "symptom": "yellow",  # not a state, but a problem that the alert rules see in a GPU's metrics
    "degraded": "orange",
    "unknown": "purple",
    "unavailable": "red",
}
RANKS = {name: rank for rank, name in enumerate(COLOURS, 1)}
EFFECTS: tuple[Effect, ...] = get_args(Effect)
PROBLEMS: tuple[Effect, ...] = ("unavailable", "unknown", "degraded")
MEANINGS = {
    "unavailable": "GPUs that no new process can use until someone acts.",
    "unknown": "GPUs that the exporter can't judge: it is paused, lacks permission, or NVML gives errors.",
    "degraded": "GPUs that still take work, but are slowed, misconfigured or due for a reset.",
    "busy": "Healthy GPUs with no room for a new process: held in exclusive mode, or out of memory.",
    "ready": "GPUs that a new process can use, whether or not they already run a job.",
}


class Look(NamedTuple):
    """How a value is shown."""

    text: str
    colour: str | None = None


SEVERITIES = {
    1: Look("info", GREY),
    2: Look("warning", COLOURS["degraded"]),
    3: Look("critical", COLOURS["unavailable"]),
}
# The stages of a repair by the Slurm hooks.
REPAIR_STAGES = {
    "waiting": Look("waiting to start", GREY),
    "resetting": Look("resetting a GPU", TEAL),
    "rebooting": Look("rebooting", TEAL),
    "checking": Look("checking", TEAL),
    "gave_up": Look("gave up", COLOURS["unavailable"]),
}
# The ways in which a node that the Slurm hooks drained returns to service.
RETURNS = {
    "after_repair": Look("after an automatic repair"),
    "by_itself": Look("with no automatic repair"),
    "by_admin": Look("by an admin"),
}
# A mode that can keep a process out has the colour of the state that results.
COMPUTE_MODES = {
    1: Look("default", COLOURS["ready"]),
    2: Look("exclusive_process", COLOURS["busy"]),
    3: Look("prohibited", COLOURS["unavailable"]),
}
# The current mode, plus twice the pending one.
MIG_MODES = {
    0: Look("off", GREY),
    1: Look("on, off after a reset", COLOURS["degraded"]),
    2: Look("off, on after a reset", COLOURS["degraded"]),
    3: Look("on", TEAL),
}


def value_map(looks: Mapping[str, Look] | Mapping[int, Look]) -> ValueMap:
    return ValueMap(
        {
            str(value): ValueMappingResult(text=look.text, color=look.colour, index=index)
            for index, (value, look) in enumerate(looks.items())
        }
    )


def ranks(names: Iterable[str]) -> dict[int, Look]:
    """Turns the ranks of those states or effects back into their names and colours."""
    return {RANKS[name]: Look(name, COLOURS[name]) for name in names}
