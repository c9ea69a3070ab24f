"""Runs another program, and never waits for it past a deadline."""

from __future__ import annotations

import os
import subprocess
import tempfile
from collections.abc import Sequence
from typing import NamedTuple

from hooks.settings import Settings


class NoAnswer(Exception):
    pass


class Outcome(NamedTuple):
    status: int
    output: str
    complaint: str


def run(command: Sequence[str], settings: Settings, timeout: float) -> Outcome:
    # Not the hook's own environment: that has the job's CUDA_VISIBLE_DEVICES.
    environment = {"PATH": settings.path}
    if slurm_conf := settings.slurm_conf or os.environ.get("SLURM_CONF"):
        environment["SLURM_CONF"] = slurm_conf
    try:
        # Files, since a child that is stuck in the driver would keep a pipe open.
        with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as errors:
            child = subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL, stdout=output, stderr=errors)
            status = child.wait(timeout)
            output.seek(0)
            errors.seek(0)
            said, complained = (file.read().decode(errors="replace").strip() for file in (output, errors))
    except subprocess.TimeoutExpired:
        child.kill()
        raise NoAnswer(f"{command[0]} did not end within {timeout:.0f} s") from None
    except OSError as error:
        raise NoAnswer(f"{command[0]}: {error.strerror}") from None
    return Outcome(status, said, complained.rpartition("\n")[2] or f"{command[0]} exited with {status}")
