"""The rules of `check-settings`. Each yields advice about one way in which Slurm's settings defeat the hooks."""

from __future__ import annotations

import math
import shutil
from collections.abc import Callable, Iterator
from typing import NamedTuple

from gpu_health.model.facts import MAX_GPUS
from gpu_health.slurm import time_limits
from gpu_health.slurm.job import Job, find_job_gpus, possible_orders
from gpu_health.slurm.repair.steps import NVIDIA_SMI
from gpu_health.slurm.settings import UNKNOWN_NUMBERING, HookSettings
from gpu_health.slurm.setup_check import wiring
from gpu_health.slurm.setup_check.advice import Advice, Change
from gpu_health.slurm.setup_check.site import Site
from gpu_health.slurm.slurm_conf import count_gpus

_INTERVAL, _LONGEST_INTERVAL = 120, 900  # the HealthCheckInterval that is suggested, and the longest without advice
_PROBES = 2  # A probe that times out is tried again, and only the second timeout stops the job.
_LEAST_MARGIN, _MARGIN = 5, 30  # the seconds that a hook needs beside its waits, and the seconds that are suggested
_DEFAULT_RESUME_TIMEOUT, _SHORTEST_BOOT, _SUGGESTED_BOOT = 60, 300, 1800  # seconds
_ONLY_ONCE = {"start_only", "reboot_only"}
_NODE_STATES = {"any", "idle", "nondrained_idle", "alloc", "mixed"}  # Slurm ignores other words, and then uses ANY.
# The nodes that the health check misses, unless HealthCheckNodeState has one of these values.
_MISSED_WITHOUT = {
    "idle nodes": {"idle", "nondrained_idle"},
    "drained nodes, which then never come back": {"idle"},
    "partly busy nodes": {"mixed"},
    "fully busy nodes": {"alloc"},
    "nodes that are DOWN, as after a power cycle": set(),
}
_NEVER = ("infinite", "unlimited", "none", "-1")


class _ShortLimit(NamedTuple):
    """One of Slurm's time limits that is too short for a hook."""

    key: str
    seconds: float  # the time that it leaves for the GPUs
    change: Change


def _hooks_are_wired(site: Site) -> Iterator[Advice]:
    for wire in wiring.WIRES:
        yield from wiring.check(site, wire)


def _gpus_are_a_resource(site: Site) -> Iterator[Advice]:
    if "gpu" not in site.slurm.items("GresTypes"):
        yield Advice(
            "GresTypes lacks gpu, so Slurm gives no job a GPU, and the Prolog and Epilog check nothing. "
            "The nodes also need Gres= and a gres.conf.",
            (site.slurm.edit_list("GresTypes", add="gpu"),),
            "Not wired",
        )


def _health_check_repeats(site: Site) -> Iterator[Advice]:
    interval, change = site.slurm.value("HealthCheckInterval"), site.slurm.write("HealthCheckInterval", _INTERVAL)
    if not interval.strip("0"):
        runs_once = bool(site.slurm.items("HealthCheckNodeState") & _ONLY_ONCE)
        problem = "HealthCheckInterval is 0 or not set, which switches the regular health check off."
        yield Advice(problem, (change,), "Advice" if runs_once else "Not wired")
    elif interval in _NEVER or (interval.isdecimal() and float(interval) > _LONGEST_INTERVAL):
        yield Advice(f"With HealthCheckInterval={interval}, a repaired node waits long for its resume.", (change,))


def _health_check_reaches_every_node(site: Site) -> Iterator[Advice]:
    states = site.slurm.items("HealthCheckNodeState")
    change = site.slurm.write("HealthCheckNodeState", "ANY,CYCLE" if "cycle" in states else "ANY")
    if states & _ONLY_ONCE:
        yield Advice("HealthCheckNodeState runs the health check only once, so nodes don't come back.", (change,))
    elif states & _NODE_STATES and "any" not in states:
        missed = "; ".join(nodes for nodes, values in _MISSED_WITHOUT.items() if not states & values)
        yield Advice(f"HealthCheckNodeState keeps the health check from {missed}.", (change,))


def _hooks_may_drain(site: Site) -> Iterator[Advice]:
    if site.slurm.value("SlurmdUser") not in ("", "root", "0", site.slurm.value("SlurmUser")):
        problem = "The hooks run as SlurmdUser, and Slurm lets only its administrators drain or resume a node."
        yield Advice(problem, (site.slurm.write("SlurmdUser", "root"),))


def _prolog_has_time(site: Site) -> Iterator[Advice]:
    probes, own = _PROBES * site.daemon_settings.probe_timeout, site.settings.prolog_timeout
    needed, suggested = probes + _LEAST_MARGIN, _suggested_limit(site, "prolog")
    start = time_limits.without_reserve(time_limits.start_limit(site.conf.options))
    longer_start = site.slurm.write(time_limits.START_KEY, suggested)
    loss = f"Two probes can take {probes:g} s, so a job may start on a GPU that hangs."
    if own is not None and own > start:
        problem = f"prolog-timeout is longer than {time_limits.START_KEY} allows, so Slurm may end a job that waits."
        yield Advice(problem, (longer_start,))
    elif start < needed:
        yield Advice(f"{time_limits.START_KEY} gives the Prolog {start:g} s. {loss}", (longer_start,))
    if (allowed := time_limits.LONGEST_PROLOG if own is None else own) < needed:
        value = None if needed <= time_limits.LONGEST_PROLOG else math.ceil(needed)
        problem = f"prolog-timeout gives the Prolog {allowed:g} s. {loss}"
        yield Advice(problem, (site.write_setting("prolog-timeout", value),))
    if short := _short_kill_limit(site, "prolog", needed):
        yield Advice(f"{short.key} gives the Prolog {short.seconds:g} s. {loss}", (short.change,))


def _epilog_has_time(site: Site) -> Iterator[Advice]:
    wait = site.settings.leftover_wait
    if short := _short_kill_limit(site, "epilog", wait + _LEAST_MARGIN):
        yield Advice(
            f"{short.key} gives the Epilog {short.seconds:g} s, and leftover-wait is {wait:g} s. "
            "So it may miss what a job leaves behind, or drain over a process that is still ending.",
            (short.change,),
        )


def _health_check_has_time(site: Site) -> Iterator[Advice]:
    wanted = site.settings.check_timeout
    if short := _short_kill_limit(site, "healthcheck", wanted):
        # Slurm before 26.05 does not start with this key, so it is suggested only to a site that has it already.
        change = (
            short.change
            if site.slurm.every(short.key)
            else site.write_setting("check-timeout", f"{HookSettings.check_timeout:g}")
        )
        yield Advice(
            f"Slurm ({short.key}) gives the health check {short.seconds:g} s, and check-timeout is {wanted:g} s. "
            "So it may end before it has recognised a hung driver, or finished a probe.",
            (change,),
        )


def _short_kill_limit(site: Site, hook: str, needed: float) -> _ShortLimit | None:
    """Returns the limit at which Slurm would kill the hook too early, or None."""
    given = time_limits.without_reserve(time_limits.kill_limit(hook, site.conf.options))
    if given >= needed:
        return None
    keys = time_limits.KILL_KEYS[hook]
    key = next((key for key in keys if site.slurm.value(key).strip("0")), keys[0])
    # One key may limit two hooks, and both must get the same line.
    value = max(_suggested_limit(site, each) for each, its_keys in time_limits.KILL_KEYS.items() if key in its_keys)
    return _ShortLimit(key, given, site.slurm.write(key, value))


def _suggested_limit(site: Site, hook: str) -> int:
    waits = {
        "prolog": max(_PROBES * site.daemon_settings.probe_timeout, site.settings.prolog_timeout or 0) + _MARGIN,
        "epilog": site.settings.leftover_wait + _MARGIN,
        "healthcheck": site.settings.check_timeout + _MARGIN / 2,
    }
    return math.ceil(min(waits[hook], time_limits.NO_LIMIT))


def _prologs_run_side_by_side(site: Site) -> Iterator[Advice]:
    if "serial" in site.slurm.items("PrologFlags"):
        yield Advice(
            "With PrologFlags=Serial, a job also waits for the Prologs and Epilogs of other jobs. "
            "After a slow probe or a leftover, Slurm may give up on a healthy job.",
            (site.slurm.edit_list("PrologFlags", remove=["serial"]),),
        )


def _stopped_jobs_run_elsewhere(site: Site) -> Iterator[Advice]:
    if "nohold_on_prolog_fail" not in site.slurm.items("SchedulerParameters"):
        yield Advice(
            "Without nohold_on_prolog_fail, a job that the Prolog stops is held until someone releases it.",
            (site.slurm.edit_list("SchedulerParameters", add="nohold_on_prolog_fail"),),
        )
    if site.slurm.value("JobRequeue") == "0" and "forcerequeueonfail" not in site.slurm.items("PrologFlags"):
        # The flag leaves the site's choice for every other failure as it is.
        has_flag = site.release and not site.is_older_than((23, 2))
        yield Advice(
            "With JobRequeue=0, a batch job that the Prolog stops ends, and does not move to another node.",
            (
                site.slurm.edit_list("PrologFlags", add="ForceRequeueOnFail")
                if has_flag
                else site.slurm.write("JobRequeue", 1),
            ),
        )


def _jobs_are_confined(site: Site) -> Iterator[Advice]:
    if site.conf.constrains_devices:
        return
    if site.cgroup.unread and site.cgroup.path.exists():
        yield Advice(f"{site.cgroup.unread[0]} can't be read, so ConstrainDevices is not known.", kind="Can't tell")
        return
    changes = []
    if "cgroup" not in site.slurm.value("TaskPlugin"):
        changes.append(site.slurm.edit_list("TaskPlugin", add="task/cgroup", remove=["task/none", "none"]))
    if site.cgroup.value("ConstrainDevices") not in ("yes", "true", "up", "1"):
        changes.append(site.cgroup.write("ConstrainDevices", "yes"))
    yield Advice(
        "Without both task/cgroup and ConstrainDevices=yes, a job chooses which GPU its number means. "
        "The Prolog then can't be sure of the job's GPUs, unless the job has them all. "
        "So another GPU's fault may stop the job, and exclusive GPUs get no probe.",
        tuple(changes),
    )
    if site.settings.numbering[0] not in ("auto", "either", UNKNOWN_NUMBERING):
        yield Advice(
            "numbering is set, although jobs choose CUDA's order. Unless every job has that order, "
            "the Prolog probes the wrong GPU, and may take an exclusive GPU from another job that is starting.",
            (site.write_setting("numbering", None),),
        )


def _numbering_is_known(site: Site) -> Iterator[Advice]:
    uses_nvml = site.conf.autodetect in ("nvml", "full")
    # With RunInJob the hooks see the job's own GPUs. For MIG instances that it has detected, Slurm gives UUIDs.
    gives_uuids = uses_nvml and any(gpu["mig_enabled"] for gpu in site.gpus)
    needs_numbers = "runinjob" not in site.slurm.items("PrologFlags") and not gives_uuids
    if site.conf.constrains_devices and needs_numbers and (doubt := _doubt_about_numbers(site)):
        yield Advice(
            f"It is unclear which GPUs Slurm's numbers mean, because {doubt}. "
            "So another GPU's fault may stop a job, and exclusive GPUs get no probe before a job.",
            (
                Change("Run `slurmd -G` to see Slurm's order. If it is not the one below, list the devices instead."),
                site.write_setting("numbering", "pci" if uses_nvml else "device-files"),
            ),
        )


def _doubt_about_numbers(site: Site) -> str:
    """Returns why the Prolog would not know a job's GPUs, or ""."""
    conf, numbering, count = site.conf, site.settings.numbering, count_gpus(site.conf.resources)
    if numbering[0] == UNKNOWN_NUMBERING or conf.has_nvidia_gpus is False:
        return ""
    if not site.gpus:  # Without a daemon, only an order that needs no GPUs can be checked.
        return possible_orders([], numbering, conf)[1] if count and conf.autodetect in ("", "off") else ""
    jobs = (Job("", numbers=(number,)) for number in range(min(count, MAX_GPUS) or len(site.gpus)))
    return next(filter(None, (find_job_gpus(job, site.gpus, numbering, conf).doubt for job in jobs)), "")


def _drained_nodes_stay_up(site: Site) -> Iterator[Advice]:
    if "drain" in site.slurm.items("SuspendExcStates"):
        return
    # A partition or a node can have its own SuspendTime.
    if any(setting.value.lower() not in _NEVER for setting in site.slurm.every("SuspendTime")):
        change = site.slurm.edit_list("SuspendExcStates", add="DRAIN")
        if site.is_older_than((23, 2)):
            change = Change("List the GPU nodes in SuspendExcNodes. SuspendExcStates=DRAIN needs Slurm 23.02.")
        yield Advice("Power saving turns a drained node off, where no health check can resume it.", (change,))
    if "idle_on_node_suspend" in site.slurm.items("SlurmctldParameters"):
        yield Advice(
            "With idle_on_node_suspend, Slurm ends a drain when it powers the node down, although nothing is repaired.",
            (site.slurm.edit_list("SlurmctldParameters", remove=["idle_on_node_suspend"]),),
        )


def _repair_can_work(site: Site) -> Iterator[Advice]:
    repair = site.settings.repair
    if "reset" in repair and not shutil.which(NVIDIA_SMI, path=site.settings.path):
        yield Advice(
            "There is no nvidia-smi on the hooks' path, so every reset of a repair fails.",
            (Change(f"Add its folder to the setting path in {site.settings_file}."),),
        )
    if "reboot" in repair and not site.slurm.value("RebootProgram"):
        yield Advice(
            "Without RebootProgram, Slurm refuses the reboot of a repair.",
            (site.slurm.write("RebootProgram", "/usr/sbin/reboot"),),
        )
    resume_timeout = site.slurm.value("ResumeTimeout") or str(_DEFAULT_RESUME_TIMEOUT)
    if "reboot" in repair and resume_timeout.isdecimal() and int(resume_timeout[:9]) < _SHORTEST_BOOT:
        yield Advice(
            f"ResumeTimeout gives a reboot {resume_timeout} s, but a GPU server often needs ten minutes. "
            "Slurm would mark the node DOWN during each repair.",
            (site.slurm.write("ResumeTimeout", _SUGGESTED_BOOT),),
        )
    if repair and site.settings.accept_demo:
        yield Advice(
            "With accept-demo, a simulated fault causes a real reset or reboot.",
            (site.write_setting("accept-demo", None),),
        )


RULES: tuple[Callable[[Site], Iterator[Advice]], ...] = (
    _hooks_are_wired,
    _gpus_are_a_resource,
    _health_check_repeats,
    _health_check_reaches_every_node,
    _hooks_may_drain,
    _prolog_has_time,
    _epilog_has_time,
    _health_check_has_time,
    _prologs_run_side_by_side,
    _stopped_jobs_run_elsewhere,
    _jobs_are_confined,
    _numbering_is_known,
    _drained_nodes_stay_up,
    _repair_can_work,
)


def check(site: Site) -> list[Advice]:
    """Returns the advice of every rule."""
    found = list(dict.fromkeys(advice for rule in RULES for advice in rule(site)))
    if not site.slurm.unread:
        return found
    names = ", ".join(map(str, site.slurm.unread))
    unsure = [advice._replace(kind="Can't tell") if advice.kind == "Not wired" else advice for advice in found]
    return [
        Advice(f"slurm.conf includes {names}, which can't be read. Any line may be there.", kind="Can't tell"),
        *unsure,
    ]
