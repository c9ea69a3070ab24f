"""Loads the daemon's settings and address for the Slurm hooks, and gives the hooks a client that asks about GPUs."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from gpu_health.children.launcher import Launcher
from gpu_health.client import control, remote
from gpu_health.client.control import ProbeAnswer
from gpu_health.client.node import NodeClient
from gpu_health.common.errors import BadSetting, UserError
from gpu_health.config import loading
from gpu_health.config.arguments import Parser
from gpu_health.config.settings import Settings
from gpu_health.model.facts import Claim
from gpu_health.model.status import Status
from gpu_health.slurm.job import Trial
from gpu_health.slurm.log import Log
from gpu_health.slurm.settings import HookSettings, exporter_command
from gpu_health.state import pauses, qualify_runs
from gpu_health.state.folder import StateFolder
from gpu_health.status.findings import Finding

_TIME_FOR_SLURM = 13.0  # the seconds that a health check has after `check-timeout`, as in slurm/run-hook
_NOT_SETTINGS = ("-h", "--help", "--version")  # With these flags, argparse would exit with 0 as if the hook had run.
_SIMULATED = "the answer is about simulated GPUs; see the setting accept-demo"


class DaemonSettings(NamedTuple):
    """The daemon's settings as a hook has loaded them, and the mistake in them if there is one."""

    flags: Sequence[str]
    settings: Settings  # A setting with a mistake has its default.
    mistake: str = ""

    @property
    def folder(self) -> StateFolder:
        return StateFolder(self.settings.state_path)

    def has_daemon(self) -> bool:
        try:
            return self.folder.has_daemon()
        except OSError:
            return False


def load_daemon_settings(flags: Sequence[str]) -> DaemonSettings:
    """Loads the daemon's settings from its flags. A mistake is returned instead of raised, so that the hook can run."""
    loading.add_flags(parser := Parser("slurm"), shown=False)
    try:
        return DaemonSettings(flags, loading.load(parser.parse_args(_refuse_help_flags(flags))))
    except BadSetting as error:
        mistake = f"daemon-flags: {error}"
    readable: list[str] = []
    for flag in _with_their_values([word for word in flags if word not in _NOT_SETTINGS]):
        with contextlib.suppress(BadSetting):
            parser.parse_known_args(flag)
            readable += flag
    return DaemonSettings(flags, loading.load_readable(parser.parse_known_args(readable)[0]), mistake)


def _with_their_values(words: Sequence[str]) -> list[list[str]]:
    """Splits a command line into its flags, each with the words that follow it."""
    starts = [index for index, word in enumerate(words) if word.startswith("--")]
    return [list(words[start:end]) for start, end in itertools.pairwise([*starts, len(words)])]


def daemon_endpoint(settings: HookSettings) -> remote.Endpoint | None:
    """Returns the daemon's address and credentials from the settings `url` and `url-flags`.

    Returns None if `url` is empty. Raises BadSetting if either setting has a mistake.
    """
    if not settings.url:
        return None
    remote.add_flags(parser := Parser("slurm"))
    try:
        arguments = parser.parse_args([f"--url={settings.url}", *_refuse_help_flags(settings.url_flags)])
    except BadSetting as error:
        raise BadSetting(f"url or url-flags: {error}") from None
    return remote.Endpoint(arguments.url, remote.credential_files(arguments))


def _refuse_help_flags(flags: Sequence[str]) -> Sequence[str]:
    """Returns the flags unchanged. Raises BadSetting if one of them asks for the help or the version."""
    if unwanted := [flag for flag in flags if flag in _NOT_SETTINGS]:
        raise BadSetting(f"{unwanted[0]} is not a setting")
    return flags


class Exporter(NodeClient):
    """The hooks' client for this node.

    Unlike NodeClient, it can pause probes and build command lines. It also refuses answers about simulated GPUs,
    unless `accept-demo` is set.
    """

    def __init__(
        self, hook_settings: HookSettings, file: Path | None, daemon: DaemonSettings, launcher: Launcher, log: Log
    ) -> None:
        super().__init__(daemon.settings, daemon_endpoint(hook_settings), launcher, log.warning)
        self._hook_settings, self._file, self._daemon = hook_settings, file, daemon
        self.trouble = ""  # a problem to report, which did not stop the hook

    def get_status(self, deadline: float, probes: bool = False) -> Status:
        status = self._refuse_demo(super().get_status(deadline, probes))
        if self.daemon_has_answered and not self._daemon.has_daemon():
            self.trouble = (
                "the hooks can't send probes or pauses to the daemon; daemon-flags must name its state folder"
            )
        return status

    def get_local_status(self, deadline: float) -> Status:
        return self._refuse_demo(super().get_local_status(deadline))

    def probe(self, names: Sequence[str], claim: Claim, deadline: float) -> ProbeAnswer:
        answer = super().probe(names, claim, deadline)
        self._refuse_demo(answer.status)
        return answer

    def try_cuda(self, trials: Sequence[Trial], deadline: float) -> list[Finding]:
        """Starts CUDA from this process, without NVML or the daemon. Returns the failures that would end a job."""
        from gpu_health.slurm import cuda_trial  # It is slow to import, and a Prolog seldom needs it.

        if self._launcher.simulated and not self._hook_settings.accept_demo:
            raise BadSetting(_SIMULATED)
        return cuda_trial.run(trials, self._launcher, self._settings.probe_timeout, deadline, self._warn)

    def pause_probes(self, names: Sequence[str], seconds: float | None) -> None:
        """Pauses the probes of the named GPUs, or of all GPUs if none is named.

        Without `seconds`, the pause lasts until this process ends. The pause is only written to a file, because the
        daemon might not answer a request. The daemon reads the pause files before it creates a CUDA context.
        """
        try:
            pauses.add(self.folder, True, seconds, while_alive=seconds is None, gpus=names)
        except OSError as error:
            self.trouble = f"can't write a pause to {self.folder.path}: {error.strerror}"

    @property
    def settings(self) -> Settings:
        """Returns the daemon's settings, as the hook has loaded them."""
        return self._settings

    def is_paused(self) -> bool:
        """Says whether a full pause is in force, without asking the daemon."""
        return pauses.full(self.folder) is not None

    def is_qualifying(self) -> bool:
        """Says whether `qualify` is running on this node."""
        return any(run.is_running for run in qualify_runs.current(self.folder))

    def qualify_command(self, names: Sequence[str]) -> list[str]:
        """Returns the command line that runs `qualify` on the named GPUs."""
        config = [f"--slurm.config={self._file}"] if self._file else []
        return [*self._program, "qualify", *self._daemon.flags, *config, f"--gpus={','.join(names)}"]

    def paused_command(self, command: Sequence[str], longest: float) -> list[str]:
        """Returns the command line that runs another command during a full pause of at most `longest` seconds."""
        return [*self._program, "pause", *self._daemon.flags, f"--for={longest:.0f}", "--", *command]

    def health_check_command(self) -> list[str]:
        """Returns a health check that the hooks start. It has a time limit, because Slurm can't kill it."""
        limit = ["timeout", "--foreground", "--signal=KILL", f"{self._hook_settings.check_timeout + _TIME_FOR_SLURM:f}"]
        return [*limit, *self._program, "slurm", "healthcheck", *([str(self._file)] if self._file else [])]

    def tell_daemon(self) -> None:
        """Makes a running daemon read the state folder now, so that its next status is up to date."""
        try:
            control.ask(self.folder, {"do": "heed_pauses"})
        except UserError as error:
            self._warn(f"the daemon's status may be out of date: {error}")

    @property
    def _program(self) -> Sequence[str]:
        return exporter_command(self._hook_settings) or self._hook_settings.exporter

    def _refuse_demo(self, status: Status) -> Status:
        if status["demo"] and not self._hook_settings.accept_demo:
            raise BadSetting(_SIMULATED)
        return status
