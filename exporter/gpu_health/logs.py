"""Log lines in logfmt or JSON. A thread writes them, so a reader that stalls can't stall the daemon."""

from __future__ import annotations

import contextlib
import json
import logging
import os
import queue
import re
import threading
import time

from gpu_health.text import iso_time

_LEVELS = {"debug": logging.DEBUG, "info": logging.INFO, "warn": logging.WARNING, "error": logging.ERROR}
_LEVEL_NAMES = {level: name for name, level in _LEVELS.items()}
_STANDARD = {*vars(logging.makeLogRecord({})), "message", "taskName"}
_BARE = re.compile(r"[\w.:/,+@-]+", re.ASCII)
_BACKLOG = 1000  # lines; more are dropped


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
        self._lines: queue.Queue[str] = queue.Queue(_BACKLOG)
        threading.Thread(target=self._write, daemon=True).start()

    def emit(self, record: logging.LogRecord) -> None:
        with contextlib.suppress(queue.Full):
            self._lines.put_nowait(self.format(record))

    def flush(self) -> None:
        deadline = time.monotonic() + 0.5
        while self._lines.unfinished_tasks and time.monotonic() < deadline:
            time.sleep(0.005)

    def _write(self) -> None:
        while True:
            line = self._lines.get()
            with contextlib.suppress(OSError):
                os.write(2, f"{line}\n".encode(errors="replace"))
            self._lines.task_done()


def set_up(level: str, format: str) -> None:
    handler = _Handler()
    handler.setFormatter(_Formatter(as_json=format == "json"))
    logging.basicConfig(level=_LEVELS[level], handlers=[handler])
    logging.getLogger("asyncio").setLevel(logging.WARNING)
