"""Starts a hook. Slurm drains a node whose Prolog or Epilog fails, so trouble of our own exits 0."""

from __future__ import annotations

import logging
import os
import sys
import syslog
from collections.abc import Callable
from pathlib import Path

from hooks.programs import NoAnswer
from hooks.settings import BadSetting, Settings, load

log = logging.getLogger(__name__)


class _Syslog(logging.Handler):
    """Slurm throws a hook's output away."""

    def emit(self, record: logging.LogRecord) -> None:
        priority = syslog.LOG_WARNING if record.levelno >= logging.WARNING else syslog.LOG_INFO
        syslog.syslog(priority, self.format(record))


def run(name: str, hook: Callable[[Settings], int]) -> int:
    syslog.openlog("gpu-health-slurm", syslog.LOG_PID, syslog.LOG_DAEMON)
    logging.basicConfig(
        level=logging.INFO, format=f"{name}: %(message)s", handlers=[logging.StreamHandler(), _Syslog()]
    )
    try:
        if not os.environ.get("SLURMD_NODENAME"):
            raise BadSetting("SLURMD_NODENAME is not set; slurmd sets it to the node's name")
        return hook(load(Path(sys.argv[1]) if sys.argv[1:] else None))
    except (BadSetting, NoAnswer) as error:
        log.warning("nothing done: %s", error)
    except Exception:
        log.exception("nothing done")
    return 0
