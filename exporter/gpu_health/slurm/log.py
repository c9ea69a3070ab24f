"""A hook's log. Slurm throws its output away, so each line goes to syslog too."""

import contextlib
import sys
import syslog

from gpu_health.common.text import printable

_LONGEST_LINE = 2000


class Log:
    """Not the logging module: a look at the GPUs without the daemon sets that up for itself."""

    def __init__(self, hook: str) -> None:
        self._hook = hook
        syslog.openlog("gpu-health-slurm", syslog.LOG_PID, syslog.LOG_DAEMON)

    def info(self, text: str) -> None:
        self._write(syslog.LOG_INFO, text)

    def warning(self, text: str) -> None:
        self._write(syslog.LOG_WARNING, text)

    def _write(self, priority: int, text: str) -> None:
        line = f"{self._hook}: {printable(text, _LONGEST_LINE)}"
        syslog.syslog(priority, line)
        with contextlib.suppress(OSError):
            print(line, file=sys.stderr)
