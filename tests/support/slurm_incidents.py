"""Writes the log of incidents as the Slurm hooks do."""

import functools
import json
from dataclasses import asdict

from gpu_health.model.incidents import IncidentLog
from gpu_health.sources.slurm_hooks import INCIDENTS_FILE


def add_events(folder, log, *events):
    """Replaces the file in that state folder, and returns the new log."""
    log = functools.reduce(IncidentLog.with_event, events, log)
    folder.mkdir(exist_ok=True)
    (draft := folder / "incidents.draft").write_text(json.dumps({"version": 1, **asdict(log)}))
    draft.replace(folder / INCIDENTS_FILE)
    return log
