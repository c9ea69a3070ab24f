"""Works out how long each hook may take, from Slurm's own limits and from the hooks' settings."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from gpu_health.slurm.settings import HookSettings

# The keys of slurm.conf that say when Slurm kills each hook. The first key that is set applies.
KILL_KEYS = {
    "prolog": ("PrologTimeout", "PrologEpilogTimeout"),
    "epilog": ("EpilogTimeout", "PrologEpilogTimeout"),
    "healthcheck": ("HealthCheckTimeout",),
}
_DEFAULT_HEALTH_CHECK_TIMEOUT = 60.0  # Before Slurm 26.05, a site can't change it.
# Slurm does not kill a Prolog after this time, but it may give up on the job that waits for the Prolog. srun and the
# controller both add MessageTimeout to it first, so MessageTimeout is no limit of its own.
START_KEY, _DEFAULT_START_TIMEOUT = "BatchStartTimeout", 10.0
LONGEST_PROLOG = 300.0  # The most seconds that the Prolog takes from Slurm's limits. slurm/run-hook relies on this.
NO_LIMIT = 65534  # Slurm treats this value and larger ones as "for ever".
# The time before a limit that is kept for telling Slurm the result. A short limit gives up only a share of itself.
_TIME_FOR_SLURM, _SHARE_FOR_SLURM = 3.0, 0.3
_TIME_TO_EXIT = 0.5


class TimeLimits(NamedTuple):
    """How long a hook may take, in seconds from its start. Infinity means that there is no limit."""

    for_gpus: float  # The hook stops checking the GPUs after this time.
    for_all: float  # Slurm's commands must have ended by this time, because Slurm then kills the hook.


def of_hook(hook: str, settings: HookSettings, options: Mapping[str, str]) -> TimeLimits:
    """Returns the limits of one hook. `options` are the settings in slurm.conf, with their keys in lower case."""
    killed_after = kill_limit(hook, options)
    allowed_by_start = min(without_reserve(start_limit(options)), LONGEST_PROLOG)
    wanted = {
        "prolog": allowed_by_start if settings.prolog_timeout is None else settings.prolog_timeout,
        "epilog": math.inf,  # Each of the Epilog's steps has its own setting.
        "healthcheck": settings.check_timeout,
    }
    return TimeLimits(min(wanted[hook], without_reserve(killed_after)), killed_after - _TIME_TO_EXIT)


def kill_limit(hook: str, options: Mapping[str, str]) -> float:
    """Returns after how many seconds Slurm kills the hook."""
    is_slurms_health_check = hook == "healthcheck" and "healthcheckprogram" in options  # Otherwise cron may run it.
    return _seconds(options, KILL_KEYS[hook], _DEFAULT_HEALTH_CHECK_TIMEOUT if is_slurms_health_check else math.inf)


def start_limit(options: Mapping[str, str]) -> float:
    """Returns for how many seconds a job can safely wait for its Prolog."""
    if options.get(START_KEY.lower()) == "0":  # Only the time that Slurm adds is left.
        return min(_seconds(options, ["MessageTimeout"], _DEFAULT_START_TIMEOUT), _DEFAULT_START_TIMEOUT)
    return _seconds(options, [START_KEY], _DEFAULT_START_TIMEOUT)


def without_reserve(limit: float) -> float:
    """Returns the part of one of Slurm's limits that a hook may spend on the GPUs."""
    return limit - min(_TIME_FOR_SLURM, limit * _SHARE_FOR_SLURM)


def _seconds(options: Mapping[str, str], keys: Sequence[str], default: float) -> float:
    """Returns the value of the first of the keys that is set."""
    for value in (options.get(key.lower(), "") for key in keys):
        if value in ("unlimited", "infinite"):
            return math.inf
        if re.fullmatch(r"[0-9]{1,9}", value) and int(value):
            return int(value) if int(value) < NO_LIMIT else math.inf
    return default
