"""Picks the command, and turns its errors into one line and an exit status."""

from __future__ import annotations

import importlib
import itertools
import os
import re
import signal
import sys
import traceback
from collections.abc import Sequence
from types import ModuleType
from typing import TextIO

from gpu_health.children.launcher import Launcher
from gpu_health.common import start_up
from gpu_health.common.errors import CannotTell, UserError
from gpu_health.config.arguments import COMMANDS, PROGRAM, VERSION, HelpWanted

_FEATURES = ("doctor", "kubernetes", "qualify", "slurm")  # these commands have a package of their own


def load_command(name: str) -> ModuleType:
    """Imports a command's module. Each is imported only when it is needed, so that every command starts quickly."""
    return importlib.import_module(f"gpu_health.{name}.command" if name in _FEATURES else f"gpu_health.commands.{name}")


def _takes_a_value(flag: str) -> bool:
    from gpu_health.config.loading import SETTINGS  # slow to import, and seldom needed here

    return not any(flag == f"--{setting.flag}" and not setting.kind for setting in SETTINGS.values())


def _split(arguments: list[str]) -> tuple[str, list[str]]:
    """The command, which may follow flags, and the other arguments."""
    for place, word in enumerate(itertools.takewhile(lambda word: word != "--", arguments)):
        before = arguments[place - 1] if place else ""
        if word in COMMANDS and not (re.fullmatch(r"--(?!no-)[^=]+", before) and _takes_a_value(before)):
            return word, arguments[:place] + arguments[place + 1 :]
    return "daemon", arguments


def _run(command: str, arguments: list[str], launcher: Launcher) -> int:
    if arguments == ["--version"]:  # the parsers take it too, but only once the whole command is loaded
        print(VERSION)
        return 0
    try:
        status: int = load_command(command).run(arguments, launcher)
    except HelpWanted as wanted:
        print(wanted.parser.format_help(), end="")
        return 0
    return status


def dispatch(arguments: Sequence[str], launcher: Launcher | None) -> int:
    start_up.begin()
    command, rest = _split(list(arguments))
    for name in ("stdin", "stdout", "stderr"):  # a closed one's number would go to the next file that is opened
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, "r+"))  # noqa: SIM115
    if reconfigure := getattr(sys.stdout, "reconfigure", None):
        reconfigure(errors="replace")  # a hook's locale may be plain C
    try:
        status = _run(command, rest, launcher or Launcher())
        sys.stdout.flush()
    except UserError as error:
        _complain(str(error))
        return error.status
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        _discard(sys.stdout)
        return 128 + signal.SIGPIPE
    except Exception as error:  # Python's own exit status, 1, would tell a scheduler that a GPU is bad
        if command == "daemon":
            raise
        _discard(sys.stdout)
        _complain(f"{error.strerror}" if isinstance(error, OSError) and not error.filename else traceback.format_exc())
        return CannotTell.status
    finally:
        start_up.end()
    return status


def _complain(text: str) -> None:
    try:
        print(f"{PROGRAM}: {text}", file=sys.stderr, flush=True)
    except OSError:
        _discard(sys.stderr)


def _discard(stream: TextIO) -> None:
    """Or the flush at exit would fail again, and change the exit status."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
