"""Writes log lines in logfmt or JSON. A thread does the writing, so a blocked reader can't block the daemon."""

from __future__ import annotations

import contextlib
import json
import logging
import os
import queue
import re
import select
import threading
import time

from gpu_health.common.text import iso_time
from gpu_health.common.threads import start_thread

_LEVELS = {"debug": logging.DEBUG, "info": logging.INFO, "warn": logging.WARNING, "error": logging.ERROR}
_LEVEL_NAMES = {level: name for name, level in _LEVELS.items()}
_STANDARD = {*vars(logging.makeLogRecord({})), "message", "taskName"}
_BARE = re.compile(r"[\w.:/,+@-]+", re.ASCII)
_BACKLOG = 1000  # the most lines that can wait to be written; further lines are dropped and counted


class _Formatter(logging.Formatter):
    def __init__(self, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        fields: dict[str, object] = {
            "time": iso_time(record.created, "milliseconds"),
            "level": _LEVEL_NAMES.get(record.levelno, "error"),
            "msg": record.getMessage(),
            **{name: value for name, value in vars(record).items() if name not in _STANDARD and value != ""},
        }
        if record.exc_info:
            fields["error"] = self.formatException(record.exc_info)
        if self._as_json:
            return json.dumps(fields, default=str)
        texts = {name: str(value) for name, value in fields.items()}
        return " ".join(
            f"{name}={text if _BARE.fullmatch(text) else json.dumps(text, ensure_ascii=not text.isprintable())}"
            for name, text in texts.items()
        )


class _Handler(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.dropped = 0  # the number of lines lost because the backlog was full
        self.unwritten = 0  # the number of lines whose write failed; only the writing thread changes this
        self._lines: queue.Queue[str] = queue.Queue(_BACKLOG)
        self._writer: threading.Thread | None = None
        self._start_writer()

    def emit(self, record: logging.LogRecord) -> None:
        try:
            self._lines.put_nowait(self.format(record))
        except queue.Full:
            self.dropped += 1
        if not self._start_writer():
            self._write_without_blocking()

    def flush(self) -> None:
        deadline = time.monotonic() + 0.5
        while self._lines.unfinished_tasks and time.monotonic() < deadline:
            time.sleep(0.005)

    def _start_writer(self) -> bool:
        """Starts the writing thread if needed, and returns whether it runs.

        After a failure, each new line tries again.
        """
        if not self._writer:
            with contextlib.suppress(OSError):
                self._writer = start_thread(self._write_forever)
        return self._writer is not None

    def _write_forever(self) -> None:
        while True:
            self._write(self._lines.get())

    def _write_without_blocking(self) -> None:
        with contextlib.suppress(OSError):  # Standard error may be closed.
            while not self._lines.empty() and select.select([], [2], [], 0)[1]:
                # The line is cut to a length that any writable pipe accepts without blocking.
                self._write(self._lines.get()[: select.PIPE_BUF // 4 - 1])

    def _write(self, line: str) -> None:
        try:
            os.write(2, f"{line}\n".encode(errors="replace"))
        except OSError:
            self.unwritten += 1
        self._lines.task_done()


def dropped_lines() -> int:
    handlers = (handler for handler in logging.root.handlers if isinstance(handler, _Handler))
    return sum(handler.dropped + handler.unwritten for handler in handlers)


def set_up(level: str, format: str) -> None:
    handler = _Handler()
    handler.setFormatter(_Formatter(as_json=format == "json"))
    logging.basicConfig(level=_LEVELS[level], handlers=[handler])
    logging.getLogger("asyncio").setLevel(logging.WARNING)
