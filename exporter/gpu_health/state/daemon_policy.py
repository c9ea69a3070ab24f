"""Shares the running daemon's policy settings through the state folder, so that commands judge as the daemon does."""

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
# Commands never inherit these settings, which can disturb jobs. The administrator accepted that risk for the daemon,
# and not for commands that other users run.
_NEVER_INHERITED = ("probe_exclusive", "probe_in_use")
_POLICY = [
    field.name for field in fields(Policy) if field.name in Settings.model_fields and field.name not in _NEVER_INHERITED
]
_PATHS = ["kmsg_path", "path_procfs", "path_sysfs"]
_ALLOCATIONS = ["owners_pod_resources", "owners_job_mapping_dir"]


@contextlib.contextmanager
def published(folder: StateFolder, settings: Settings) -> Iterator[None]:
    """Writes the policy file and keeps it locked during the `with` block.

    Readers trust the file only while it is locked, so the policy expires when the daemon ends.
    """
    names = (*_POLICY, *_PATHS, *_ALLOCATIONS)
    policy = {name: value for name in names if (value := getattr(settings, name)) is not None}
    with contextlib.ExitStack() as stack:
        # An error is not logged here, because the code that saves state.json reports a folder that can't be written.
        with contextlib.suppress(OSError):
            if not settings.demo:
                stack.callback(
                    os.close, folder.write_and_lock(folder.path / _FILE, json.dumps(policy, default=str).encode())
                )
        yield


def inherit(settings: Settings, is_for_a_job: bool, with_allocations: bool = False) -> Settings:
    """Returns the settings, with the running daemon's value for each shared setting that the user has not set."""
    wanted = (*_POLICY, *_PATHS, *(_ALLOCATIONS if with_allocations else ()))
    try:
        data, daemon_runs = read_with_lock(settings.state_path / _FILE)
        if not daemon_runs:
            return settings
        given = {name: value for name, value in json.loads(data).items() if name in wanted}
        daemon_settings = Settings.model_validate(given)
    except (OSError, ValueError, AttributeError, RecursionError):
        return settings
    # A daemon in a container may see the host under paths that don't exist here.
    inherited = [name for name in given if name in _POLICY or os.path.exists(getattr(daemon_settings, name))]
    if is_for_a_job:  # The expect_* settings describe the whole node, and a job may have only part of the node.
        inherited = [name for name in inherited if not name.startswith("expect_")]
    unset = {name: getattr(daemon_settings, name) for name in inherited if name not in settings.model_fields_set}
    return settings.model_copy(update=unset)
