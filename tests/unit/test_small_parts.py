"""Durations in words, and doing without threads or a log's reader."""

import asyncio
import subprocess
import sys
import threading
from unittest.mock import Mock

import bcrypt
import pytest

from gpu_health.common.text import duration
from gpu_health.common.threads import in_background
from gpu_health.sources.owners import UserNames
from gpu_health.web.logins import Logins


@pytest.mark.parametrize(
    ("seconds", "text"),
    [
        (0, "0s"),
        (0.3, "300ms"),
        (0.9999, "1s"),
        (1.5, "1.5s"),
        (59.7, "1m"),
        (90, "1m30s"),
        (600, "10m"),
        (2 * 3600 + 59 * 60, "2h59m"),
        (3 * 3600 - 1, "3h"),
        (47 * 3600, "1d23h"),
    ],
)
def test_duration(seconds, text):
    assert duration(seconds) == text


@pytest.fixture
def no_threads(monkeypatch):
    monkeypatch.setattr(threading.Thread, "start", Mock(side_effect=RuntimeError("can't start new thread")))


def test_background_work_fails_with_os_error(no_threads):
    async def run():
        return await asyncio.gather(in_background(int), return_exceptions=True)

    assert isinstance(asyncio.run(run())[0], OSError)


def test_user_name_is_asked_for_again(no_threads, monkeypatch):
    names = UserNames()
    assert names(0) is None
    monkeypatch.undo()
    while not (name := names(0)):
        pass
    assert name == "root"


@pytest.mark.parametrize(("login", "accepted"), [(b"Basic YTpi", True), (b"Basic YTpj", False)])  # a:b and a:c
def test_logins_are_still_checked(no_threads, login, accepted):
    logins = Logins({"a": bcrypt.hashpw(b"b", bcrypt.gensalt(4)).decode()})
    assert asyncio.run(asyncio.wait_for(logins.accepts(login, "client"), 40)) == accepted


@pytest.mark.parametrize("prelude", ["", "threading.stack_size(2**46)"], ids=["with a thread", "without"])
def test_log_lines_are_written_or_counted(prelude):
    code = (
        f"import logging, threading; from gpu_health.common import logs; {prelude}\n"
        "logs.set_up('info', 'logfmt')\n"
        "for _ in range(3000): logging.info('x' * 500)\n"
        "print(logs.dropped_lines(), flush=True)"
    )
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        dropped = int(process.stdout.readline())
        written = len(process.stderr.readlines())
    assert dropped > 1000 and written > 0
    assert 2000 - 1 <= written + dropped <= 3000  # the backlog of 1000 may be lost at exit
