"""Gets a report from the daemon, else from a check of our own."""

from __future__ import annotations

import json
import logging
import time
from collections.abc import Sequence

from hooks import programs
from hooks.programs import NoAnswer
from hooks.report import Report
from hooks.settings import Settings

_DAEMON_SHARE = 0.25  # of the time; the rest is for a check of our own
_OVERRUN = 1.0  # check keeps its own timeout; this is for when it can't even start

log = logging.getLogger(__name__)


class Exporter:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._has_daemon = bool(settings.url)

    def check(self, seconds: float, gpus: Sequence[str] = (), probes: bool = True) -> Report:
        settings, deadline = self._settings, time.monotonic() + seconds
        only = [f"--gpus={gpu}" for gpu in gpus]
        if self._has_daemon:
            flags = [f"--url={settings.url}", *settings.url_flags, *only]
            try:
                return self._check(flags, seconds * _DAEMON_SHARE)
            except NoAnswer as error:
                log.warning("checking without the daemon: %s", error)
                self._has_daemon = False
        flags = [*settings.daemon_flags, *only, *([] if probes else ["--probe.interval=0"])]
        return self._check(flags, deadline - time.monotonic())

    def pause_probes(self, seconds: float) -> None:
        """The pause holds from when it is written, even if we don't stay for the daemon's answer."""
        settings = self._settings
        command = [*settings.exporter, "pause", "--probes", f"--for={settings.probe_pause}"]
        outcome = programs.run([*command, *settings.daemon_flags], settings, seconds)
        if outcome.status:
            raise NoAnswer(outcome.complaint)
        if self._has_daemon and outcome.complaint.startswith("No daemon"):
            raise NoAnswer("the pause missed the daemon; daemon-flags must name its state folder")

    def _check(self, flags: list[str], seconds: float) -> Report:
        settings, seconds = self._settings, max(seconds, 0.1)
        command = [*settings.exporter, "check", "--format=json", f"--timeout={seconds:.1f}", *flags]
        command += [f"--fail-on={name}" for name in settings.fail_on]
        outcome = programs.run(command, settings, seconds + _OVERRUN)
        try:
            document = json.loads(outcome.output)
        except ValueError:  # a crash exits 1 too, so only the document makes it a verdict
            raise NoAnswer(outcome.complaint) from None
        if document["demo"] and not settings.accept_demo:
            raise NoAnswer("the answer is about simulated GPUs")
        return Report(outcome.status, document)
