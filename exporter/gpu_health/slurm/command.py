"""The `slurm` command, which runs one Slurm hook or checks the hooks' settings."""

from __future__ import annotations

import os
import traceback
from pathlib import Path

from gpu_health.children.launcher import Launcher
from gpu_health.common.errors import BadSetting, CannotTell, UserError
from gpu_health.common.text import printable
from gpu_health.config import loading
from gpu_health.config.arguments import Parser
from gpu_health.slurm import epilog, healthcheck, prolog
from gpu_health.slurm import settings as hook_settings
from gpu_health.slurm.exporter import DaemonSettings, Exporter, daemon_endpoint, load_daemon_settings
from gpu_health.slurm.hook import Hook
from gpu_health.slurm.job import Job
from gpu_health.slurm.log import Log
from gpu_health.slurm.node import SlurmNode
from gpu_health.slurm.records import Records
from gpu_health.slurm.settings import HookSettings
from gpu_health.sources.host import boot_id, process_started
from gpu_health.sources.slurm_hooks import HOOKS, NOT_STARTED

STOP_JOB = 75  # The exit status that tells slurm/prolog to stop the job. It is not 1, because a crash exits with 1.
CHECK = "check-settings"


def run(argv: list[str], launcher: Launcher) -> int:
    parser = Parser(
        "slurm",
        usage=f"{{{','.join((*HOOKS, CHECK))}}} [FILE] [flags]",
        epilog="Configure Slurm to run the scripts in slurm/, which call this command.\n"
        "It accepts the daemon's flags. The flags in the setting daemon-flags are added after them.\n"
        f"Exit status: 0, even if the hook itself has a problem; {STOP_JOB} if the job may not start.\n"
        f"For {CHECK}, the exit status is 0 if the settings are valid, and 2 if they are not.",
    )
    parser.add_argument("hook", choices=(*HOOKS, CHECK), help=f"The hook to run, or {CHECK}.")
    parser.add_argument("file", nargs="?", type=Path, help=f"The settings file. Default: {hook_settings.usual_file()}.")
    loading.add_flags(parser, shown=False)
    arguments = parser.parse_intermixed_args(argv)
    flags = [word for word in argv if word != arguments.hook and Path(word) != arguments.file]
    file = arguments.file and arguments.file.absolute()

    settings, daemon, mistakes = _load_settings(arguments.hook, file, flags)
    if arguments.hook == CHECK:
        return _check_settings(file, settings, mistakes)
    name = os.environ.get("SLURMD_NODENAME")
    if not name:
        raise BadSetting("SLURMD_NODENAME is not set; slurmd sets it to the node's name")

    log, shown_file = Log(arguments.hook), file or hook_settings.usual_file()
    troubles: list[str] = []
    records = Records(daemon.folder, boot_id(daemon.settings.path_procfs), troubles.append)
    may_start = True
    if mistakes:
        troubles += [f"{mistake}; the hook does nothing until this is corrected" for mistake in mistakes]
    else:
        exporter = Exporter(settings, file, daemon, launcher, log)
        hook = Hook(settings, SlurmNode(name, settings), exporter, records, log, process_started())
        may_start = _run_hook(arguments.hook, hook, troubles)
        troubles += filter(None, [exporter.trouble])
        if daemon.mistake:
            troubles.append(f"{shown_file}: {daemon.mistake}; the Prolog used the running daemon's settings")
    for trouble in troubles:
        log.warning(trouble)
    is_valid = not (mistakes or daemon.mistake)
    solved_prefixes = (NOT_STARTED, f"{shown_file}:") if is_valid else (NOT_STARTED,)
    records.report(arguments.hook, troubles[0] if troubles else "", solved_prefixes)
    return 0 if may_start else STOP_JOB


def _load_settings(name: str, file: Path | None, flags: list[str]) -> tuple[HookSettings, DaemonSettings, list[str]]:
    """Returns the hooks' settings, the daemon's settings, and the mistakes that keep the hook from running."""
    settings, mistakes = hook_settings.load(file)
    daemon, shown_file = load_daemon_settings([*flags, *settings.daemon_flags]), file or hook_settings.usual_file()
    # A running daemon keeps the settings that it started with, so the Prolog can work despite a bad config file.
    if daemon.mistake and not (name == "prolog" and daemon.has_daemon()):
        mistakes.append(f"{shown_file}: {daemon.mistake}")
    try:
        daemon_endpoint(settings)
    except BadSetting as error:
        mistakes.append(f"{shown_file}: {error}")
    return settings, daemon, mistakes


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


def _check_settings(file: Path | None, settings: HookSettings, mistakes: list[str]) -> int:
    """Prints that the settings are valid, or raises BadSetting with every mistake."""
    shown_file = file or hook_settings.usual_file()
    mistakes += (f"{shown_file}: {mistake}" for mistake in hook_settings.missing_files(settings))
    if mistakes:
        raise BadSetting("\n".join(printable(mistake, 1024) for mistake in mistakes))
    print(
        f"{printable(shown_file, 4096)} is valid."
        if shown_file.exists()
        else f"There is no {shown_file}, so the defaults apply."
    )
    return 0
