"""The `slurm` command, which runs one Slurm hook or checks how the hooks are set up."""

from __future__ import annotations

import os
import traceback
from dataclasses import replace
from pathlib import Path

from gpu_health.children.launcher import Launcher
from gpu_health.common.errors import BadSetting, CannotTell, UserError
from gpu_health.config import loading
from gpu_health.config.arguments import Parser
from gpu_health.slurm import epilog, healthcheck, prolog, slurm_conf, time_limits
from gpu_health.slurm import settings as hook_settings
from gpu_health.slurm.exporter import DaemonSettings, Exporter, daemon_endpoint, load_daemon_settings
from gpu_health.slurm.hook import Hook
from gpu_health.slurm.job import Job
from gpu_health.slurm.log import Log
from gpu_health.slurm.node import SlurmNode
from gpu_health.slurm.prolog import STOP_JOB
from gpu_health.slurm.records import Records
from gpu_health.slurm.settings import QUALIFY, HookSettings
from gpu_health.sources.host import boot_id, process_started
from gpu_health.sources.slurm_hooks import HOOKS, NOT_STARTED

CHECK = "check-settings"


def run(argv: list[str], launcher: Launcher) -> int:
    parser = Parser(
        "slurm",
        usage=f"{{{','.join((*HOOKS, CHECK))}}} [FILE] [flags]",
        epilog="Configure Slurm to run the scripts in slurm/, which call this command.\n"
        "It accepts the daemon's flags. The flags in the setting daemon-flags are added after them.\n"
        f"Exit status: 0, even if the hook itself has a problem; {STOP_JOB} if the job may not start.\n"
        f"{CHECK} also reads slurm.conf. It exits with 2 for a mistake in the hooks' settings,\n"
        "with 1 if Slurm never runs one of the hooks, and otherwise with 0, even if it has advice.",
    )
    parser.add_argument("hook", choices=(*HOOKS, CHECK), help=f"The hook to run, or {CHECK}.")
    parser.add_argument("file", nargs="?", type=Path, help=f"The settings file. Default: {hook_settings.usual_file()}.")
    loading.add_flags(parser, shown=False)
    arguments = parser.parse_intermixed_args(argv)
    flags = [word for word in argv if word != arguments.hook and Path(word) != arguments.file]
    file = arguments.file and arguments.file.absolute()

    settings, daemon, mistakes = _load_settings(file, flags)
    shown_file = file or hook_settings.usual_file()
    if arguments.hook == CHECK:
        from gpu_health.slurm.setup_check import report  # A hook does not need it, and must start quickly.

        return report.run(shown_file, settings, daemon, mistakes)
    if not (name := os.environ.get("SLURMD_NODENAME")):
        raise BadSetting("SLURMD_NODENAME is not set; slurmd sets it to the node's name")

    log, node = Log(arguments.hook), SlurmNode(name, settings)
    troubles = [f"{mistake}; the hook uses a safe value instead" for mistake in mistakes]
    records = Records(daemon.folder, boot_id(daemon.settings.path_procfs), troubles.append)
    exporter = Exporter(settings, file, daemon, launcher, log)
    conf = slurm_conf.read(node.slurm_conf, name)
    limits, started = time_limits.of_hook(arguments.hook, settings, conf.options), process_started()
    node.deadline = started + limits.for_all
    hook = Hook(settings, conf, node, exporter, records, log, started + limits.for_gpus)
    may_start = _run_hook(arguments.hook, hook, troubles)
    troubles += filter(None, [exporter.trouble])
    for trouble in troubles:
        log.warning(trouble)
    solved_prefixes = (NOT_STARTED,) if mistakes else (NOT_STARTED, f"{shown_file}:")
    records.report_trouble(arguments.hook, troubles[0] if troubles else "", solved_prefixes)
    return 0 if may_start else STOP_JOB


def _load_settings(file: Path | None, flags: list[str]) -> tuple[HookSettings, DaemonSettings, list[str]]:
    """Returns the hooks' settings, the daemon's settings, and the mistakes in both. The settings are always usable."""
    settings, mistakes = hook_settings.load(file)
    settings, others = hook_settings.with_files_checked(settings)
    if (daemon := load_daemon_settings([*flags, *settings.daemon_flags])).mistake:
        others.append(daemon.mistake)
        settings = replace(settings, knows_when_to_resume=False)  # The mistake may hide one of the site's own faults.
    try:
        daemon_endpoint(settings)
    except BadSetting as error:
        others.append(str(error))
        settings = replace(settings, url=HookSettings.url, url_flags=())
    if (mistakes or others) and settings.required_test(after_a_repair=bool(settings.repair))[:1] == (QUALIFY,):
        settings = replace(settings, knows_when_to_resume=False)  # `qualify` refuses to run with these settings.
    return settings, daemon, mistakes + [f"{file or hook_settings.usual_file()}: {mistake}" for mistake in others]


def _run_hook(name: str, hook: Hook, troubles: list[str]) -> bool:
    """Runs the hook, and returns whether the job may start.

    Slurm drains a node whose Prolog or Epilog fails. So an error in the hook itself does not stop the job. The error is
    logged, or added to `troubles`, the list of problems that the caller logs and reports to the daemon.
    """
    job = Job.from_environment(os.environ)
    for variable in [variable for variable in os.environ if variable.startswith("CUDA_")]:
        del os.environ[variable]  # These variables describe the job, and must not reach the hook's children.
    try:
        if name == "healthcheck":
            healthcheck.run(hook)
        elif job.has_gpus and name == "epilog":
            epilog.run(hook, job)
        elif job.has_gpus:
            return prolog.run(hook, job)
    except UserError as error:
        # If a Prolog or Epilog gets no answer, that is only logged. The next health check reports the problem if it
        # lasts.
        may_be_temporary = isinstance(error, CannotTell) and name != "healthcheck"
        (hook.log.warning if may_be_temporary else troubles.append)(f"the hook did nothing: {error}")
    except Exception as error:
        for line in traceback.format_exc().splitlines():
            hook.log.warning(line)
        troubles.append(f"the hook did nothing, because of a bug in the exporter: {error!r}")
    return True
