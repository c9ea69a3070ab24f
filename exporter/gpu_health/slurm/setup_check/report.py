"""Runs `check-settings`, and prints what it has found."""

from __future__ import annotations

import math
import os
import sys
from pathlib import Path

from gpu_health.client import remote
from gpu_health.common.errors import BadSetting, CannotTell
from gpu_health.common.text import printable
from gpu_health.model.status import Status
from gpu_health.slurm import time_limits
from gpu_health.slurm.conf_files import USUAL_FOLDERS, find_slurm_conf
from gpu_health.slurm.exporter import DaemonSettings, daemon_endpoint
from gpu_health.slurm.settings import HookSettings
from gpu_health.slurm.setup_check import rules, wiring
from gpu_health.slurm.setup_check.advice import Advice, ConfFile
from gpu_health.slurm.setup_check.site import Site

NOT_WIRED = 1  # the exit status if Slurm certainly never runs one of the hooks
_DAEMON_TIMEOUT = 2.0


def run(file: Path, settings: HookSettings, daemon: DaemonSettings, mistakes: list[str]) -> int:
    """Prints the report, and returns the exit status. Raises BadSetting afterwards if there are mistakes."""
    if not mistakes:
        _say(f"{file} is valid." if os.path.exists(file) else f"There is no {file}, so the defaults apply.")
    if settings.dry_run:
        _say("dry-run is on: the hooks only log what they would do. They drain no node and stop no job.")
    status, about_daemon = _ask_daemon(settings, daemon)
    _say(about_daemon)
    found = []
    if slurm := _read_slurm_conf(settings):
        site = Site(file, settings, daemon.settings, status["gpus"] if status else [], slurm)
        _say_times(site)
        found = rules.check(site)
        _say_advice(found, slurm.path)
    sys.stdout.flush()
    if mistakes:
        raise BadSetting("\n".join(printable(mistake, 1024) for mistake in mistakes))
    return NOT_WIRED if any(advice.kind == "Not wired" for advice in found) else 0


def _ask_daemon(settings: HookSettings, daemon: DaemonSettings) -> tuple[Status | None, str]:
    """Returns the daemon's status, and a sentence about how well the hooks reach the daemon."""
    if not (endpoint := daemon_endpoint(settings)):
        return None, "url is empty, so the hooks check the GPUs without a daemon."
    try:
        status = remote.fetch_status(endpoint, _DAEMON_TIMEOUT)
    except CannotTell as error:
        return None, f"The daemon does not answer, so the hooks would check the GPUs without it: {error}"
    if status["demo"] and not settings.accept_demo:
        return status, "The daemon shows simulated GPUs, so the hooks do nothing. See the setting accept-demo."
    folder = daemon.folder.path
    try:
        if daemon.folder.has_daemon():
            return status, f"The daemon answers, and shares the state folder {folder} with the hooks."
    except OSError:
        return status, f"The daemon answers. Only root can tell whether it uses the state folder {folder}."
    return status, (
        f"The daemon answers, but does not use the state folder {folder}, so the hooks can't send it probes or pauses. "
        "Give daemon-flags the daemon's --config.file or --state.dir."
    )


def _read_slurm_conf(settings: HookSettings) -> ConfFile | None:
    """Returns slurm.conf, or says why it can't."""
    given = settings.slurm_conf or os.environ.get("SLURM_CONF", "")
    if not (path := find_slurm_conf(given)):
        where = f"at {given}" if given else f"in {', '.join(USUAL_FOLDERS)}"
        _say(f"slurm.conf was not found {where}, so Slurm's settings were not checked. Set slurm-conf to its path.")
        return None
    if (slurm := ConfFile(path.absolute())).path in slurm.unread:
        _say(f"{path} can't be read, so Slurm's settings were not checked. Run this command as root.")
        return None
    return slurm


def _say_times(site: Site) -> None:
    options = site.conf.options
    prolog, epilog = (time_limits.of_hook(hook, site.settings, options).for_gpus for hook in ("prolog", "epilog"))
    for_epilog = "has no time limit" if math.isinf(epilog) else f"gets {epilog:g} s"
    _say(f"By {site.slurm.path}, the Prolog gets {prolog:g} s for the GPUs, and the Epilog {for_epilog}.")
    if wiring.runs_other_programs(site, wiring.WIRES[0]) and site.settings.prolog_timeout is None:
        _say(
            "The job also waits for your own Prolog. "
            f"If that is slow, set prolog-timeout so that both fit into {time_limits.START_KEY}."
        )


def _say_advice(found: list[Advice], slurm_conf: Path) -> None:
    for advice in found:
        print()
        _say(f"{advice.kind}: {advice.problem}")
        for change in advice.changes:
            _say(f"  {change.instruction}")
            if change.text:
                _say(f"    {change.text}")
    if found:
        print("\nAfter a change to Slurm's files, copy them to every node, and run `scontrol reconfigure`.")
        print("After a change to GresTypes or TaskPlugin, restart slurmctld and slurmd instead.")
    else:
        _say(f"All three hooks are wired, and nothing in {slurm_conf} defeats them.")


def _say(line: str) -> None:
    print(printable(line, 8192))
