"""Reads one node's exporter, and knows for how long it has been silent."""

from __future__ import annotations

import contextlib
import logging
import time

from gpu_health.controller.decision import Look
from gpu_health.controller.exporters import Exporters, NoAnswer
from gpu_health.controller.objects import Pod
from gpu_health.controller.record import Summary

_HISTORY_LAG = 5.0  # the exporter writes its history a little after its status changes
_LONGEST_PATIENCE = 3600.0

log = logging.getLogger(__name__)


class Lookout:
    def __init__(self, exporters: Exporters, silence: float) -> None:
        self._exporters, self._silence, self._patience = exporters, silence, silence
        self._silent_since: float | None = None
        self._news: tuple[str, int] | None = None
        self._news_at = self._history_at = self._history_used_at = 0.0

    @property
    def is_silent(self) -> bool:
        return self._silent_since is not None

    async def look(self, node: str, pod: Pod | None) -> Look:
        try:
            if not pod:
                return self._silent(Summary("Unknown", "NoExporter", "The node has no exporter pod."))
            reading = await self._exporters.status(pod)
        except NoAnswer as error:
            if not self.is_silent:
                log.info("an exporter doesn't answer", extra={"node": node, "error": error})
            return self._silent(Summary("Unknown", "ExporterUnreachable", f"The exporter can't be read: {error}."))
        self._silent_since, self._patience, now = None, self._silence, time.monotonic()
        if self._news != (pod.uid, reading.news):
            self._news, self._news_at = (pod.uid, reading.news), now
        if self._history_used_at < self._news_at + _HISTORY_LAG:
            with contextlib.suppress(NoAnswer):  # the verdict doesn't need it, and the next look tries again
                reading = reading._replace(history=await self._exporters.history(pod))
                self._history_at = now
        return reading

    def _silent(self, summary: Summary) -> Summary | None:
        if self._silent_since is None:
            self._silent_since = time.monotonic()
        return summary if time.monotonic() - self._silent_since >= self._patience else None

    def history_is_stored(self) -> None:
        self._history_used_at = self._history_at

    def another_has_heard(self) -> None:
        """Another replica reads an exporter that we can't, so the trouble is ours, and we must not fight it."""
        if self._silent_since is not None and time.monotonic() - self._silent_since >= self._patience:
            self._silent_since, self._patience = time.monotonic(), min(4 * self._patience, _LONGEST_PATIENCE)
