"""`slurm`: runs one of Slurm's hooks, or checks their settings."""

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

STOP_JOB = 75  # not 1, which a crash gives too; slurm/prolog knows this number
CHECK = "check-settings"


def run(argv: list[str], launcher: Launcher) -> int:
    parser = Parser(
        "slurm",
        usage=f"{{{','.join((*HOOKS, CHECK))}}} [FILE] [flags]",
        epilog="Give Slurm the scripts in slurm/, which call this. The daemon's flags apply, before daemon-flags.\n"
        f"Exit status: 0, also over trouble of our own; {STOP_JOB} if the job may not start.\n"
        f"For {CHECK}: 0; 2 if a setting is bad.",
    )
    parser.add_argument("hook", choices=(*HOOKS, CHECK), help="What to do.")
    parser.add_argument("file", nargs="?", type=Path, help=f"The settings. Default: {hook_settings.usual_file()}.")
    loading.add_flags(parser, shown=False)
    arguments = parser.parse_intermixed_args(argv)
    flags = [word for word in argv if word != arguments.hook and Path(word) != arguments.file]
    file = arguments.file and arguments.file.absolute()

    settings, daemon, mistakes = _load(arguments.hook, file, flags)
    if arguments.hook == CHECK:
        return _check(file, settings, mistakes)
    name = os.environ.get("SLURMD_NODENAME")
    if not name:
        raise BadSetting("SLURMD_NODENAME is not set; slurmd sets it to the node's name")

    log, where = Log(arguments.hook), file or hook_settings.usual_file()
    troubles: list[str] = []
    records = Records(daemon.folder, boot_id(daemon.settings.path_procfs), troubles.append)
    may_start = True
    if mistakes:
        troubles += [f"{mistake}; nothing is done until that is mended" for mistake in mistakes]
    else:
        exporter = Exporter(settings, file, daemon, launcher, log)
        hook = Hook(settings, SlurmNode(name, settings), exporter, records, log, process_started())
        may_start = _run_hook(arguments.hook, hook, troubles)
        troubles += filter(None, [exporter.trouble])
        if daemon.mistake:
            troubles.append(f"{where}: {daemon.mistake}; the Prolog used the running daemon's settings")
    for trouble in troubles:
        log.warning(trouble)
    is_valid = not (mistakes or daemon.mistake)
    mended = (NOT_STARTED, f"{where}:") if is_valid else (NOT_STARTED,)
    records.report(arguments.hook, troubles[0] if troubles else "", mended)
    return 0 if may_start else STOP_JOB


def _load(name: str, file: Path | None, flags: list[str]) -> tuple[HookSettings, DaemonSettings, list[str]]:
    """Returns the hooks' settings, the daemon's, and the mistakes in them that keep the hook from running."""
    settings, mistakes = hook_settings.load(file)
    daemon, where = load_daemon_settings([*flags, *settings.daemon_flags]), file or hook_settings.usual_file()
    # A running daemon keeps the settings that it started with, so a bad edit of its config need not stop the Prolog.
    if daemon.mistake and not (name == "prolog" and daemon.has_daemon()):
        mistakes.append(f"{where}: {daemon.mistake}")
    try:
        daemon_endpoint(settings)
    except BadSetting as error:
        mistakes.append(f"{where}: {error}")
    return settings, daemon, mistakes


def _run_hook(name: str, hook: Hook, troubles: list[str]) -> bool:
    """Slurm drains a node whose Prolog or Epilog fails, so trouble of our own is only reported."""
    job = Job.from_environment(os.environ)
    for variable in [variable for variable in os.environ if variable.startswith("CUDA_")]:
        del os.environ[variable]  # they are the job's, and must not reach our children
    try:
        if name == "healthcheck":
            healthcheck.run(hook)
        elif job.has_gpus and name == "epilog":
            epilog.run(hook, job)
        elif job.has_gpus:
            return prolog.run(hook, job)
    except UserError as error:
        # A missed answer is for the log, unless the next health check will tell whether it lasts.
        is_passing = isinstance(error, CannotTell) and name != "healthcheck"
        (hook.log.warning if is_passing else troubles.append)(f"nothing done: {error}")
    except Exception as error:
        for line in traceback.format_exc().splitlines():
            hook.log.warning(line)
        troubles.append(f"nothing done, over a bug of ours: {error!r}")
    return True


def _check(file: Path | None, settings: HookSettings, mistakes: list[str]) -> int:
    where = file or hook_settings.usual_file()
    mistakes += (f"{where}: {mistake}" for mistake in hook_settings.missing_files(settings))
    if mistakes:
        raise BadSetting("\n".join(printable(mistake, 1024) for mistake in mistakes))
    print(f"{printable(where, 4096)} is valid." if where.exists() else f"There is no {where}, so the defaults apply.")
    return 0
