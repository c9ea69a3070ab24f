"""The running daemon's policy, left in its state folder so that commands agree with it."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Iterator
from dataclasses import fields

from gpu_health.config.settings import Settings
from gpu_health.model.policy import Policy
from gpu_health.state.folder import StateFolder, read_with_lock

_FILE = "policy.json"
# A command that the daemon's admin didn't start must not take risks with jobs in that admin's name.
_NEVER = ("probe_exclusive", "probe_in_use")
_POLICY = [field.name for field in fields(Policy) if field.name in Settings.model_fields and field.name not in _NEVER]
_PATHS = ["kmsg_path", "path_procfs", "path_sysfs"]
_ALLOCATIONS = ["owners_pod_resources", "owners_job_mapping_dir"]


@contextlib.contextmanager
def published(folder: StateFolder, settings: Settings) -> Iterator[None]:
    """The file counts only while its lock is held, so it ends with the daemon."""
    names = (*_POLICY, *_PATHS, *_ALLOCATIONS)
    policy = {name: value for name in names if (value := getattr(settings, name)) is not None}
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # the state file's own write reports a folder that can't be written
            if not settings.demo:
                stack.callback(
                    os.close, folder.write_and_lock(folder.path / _FILE, json.dumps(policy, default=str).encode())
                )
        yield


def inherit(settings: Settings, is_for_a_job: bool, with_allocations: bool = False) -> Settings:
    """These settings, with the daemon's for whatever the user has left unset."""
    wanted = (*_POLICY, *_PATHS, *(_ALLOCATIONS if with_allocations else ()))
    try:
        data, daemon_runs = read_with_lock(settings.state_path / _FILE)
        if not daemon_runs:
            return settings
        given = {name: value for name, value in json.loads(data).items() if name in wanted}
        theirs = Settings.model_validate(given)
    except (OSError, ValueError, AttributeError, RecursionError):
        return settings
    # A daemon in a container may see the host under paths that don't exist here.
    taken = [name for name in given if name in _POLICY or os.path.exists(getattr(theirs, name))]
    if is_for_a_job:  # what the daemon expects of the node says nothing of a job's share
        taken = [name for name in taken if not name.startswith("expect_")]
    unset = {name: getattr(theirs, name) for name in taken if name not in settings.model_fields_set}
    return settings.model_copy(update=unset)
