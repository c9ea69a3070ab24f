"""The log of a hook. Slurm discards a hook's output, so each line is also sent to syslog."""

import contextlib
import sys
import syslog

from gpu_health.common.text import printable

_LONGEST_LINE = 2000


class Log:
    """Writes lines to syslog and to standard error.

    It does not use the `logging` module, because a check without the daemon reconfigures or disables that module.
    """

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
