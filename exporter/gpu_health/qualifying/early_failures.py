"""Stores a failure as soon as it is certain, so that `kill -9` or a crash of the node hours later doesn't lose it."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Sequence
from pathlib import Path

from gpu_health.control import qualify_results
from gpu_health.control.state_folder import StateFolder
from gpu_health.model.qualification import Qualification
from gpu_health.model.trials import Judged, Run, Trial
from gpu_health.threads import in_background
from gpu_health.verdict import qualify_faults, qualify_judge

_CAUSE_SHOWS_WITHIN = 2.0  # seconds; a GPU's links go down before the driver finds that it is lost


class EarlyFailures:
    def __init__(self, folder: StateFolder, procfs: Path) -> None:
        self._folder, self._procfs = folder, procfs
        self._stored: dict[str, Qualification] = {}
        self._storing: asyncio.Future[None] | None = None
        self.note = ""  # for the user

    def look_at(self, so_far: Run) -> None:
        """It writes on a thread: a slow disk must not keep us from giving way to a job."""
        if self._storing and not self._storing.done():
            return
        judged = qualify_judge.judge(so_far)
        failed = {trial.uuid: result for trial, result in judged if result.outcome == "failed" and not _is_fresh(trial)}
        if new := {uuid: result for uuid, result in failed.items() if uuid not in self._stored}:
            self._storing = in_background(lambda: self._store(new))

    def _store(self, results: dict[str, Qualification]) -> None:
        with contextlib.suppress(OSError):  # the end of the run tries again, and says what is wrong
            self.note = qualify_results.store(self._folder, list(results.values()), self._procfs) or self.note
            self._stored = self._stored | results

    async def merge(self, judged: Sequence[Judged]) -> tuple[list[Judged], list[Qualification]]:
        """The run's last word, in which a stored failure stands, and those of its results that are still news."""
        if self._storing:
            await asyncio.wait([self._storing])
        merged, news = [], []
        for trial, result in judged:
            stored = self._stored.get(trial.uuid)
            if stored and (result.outcome != "failed" or result.message == stored.message):
                result = stored
            elif not trial.refusal:
                news.append(result)
            merged.append(Judged(trial, result))
        return merged, news


def _is_fresh(trial: Trial) -> bool:
    """Whether it may yet turn out to be another GPU's doing."""
    return trial.faulty_for < _CAUSE_SHOWS_WITHIN and any(found.spreads for found in qualify_faults.evidence(trial))
