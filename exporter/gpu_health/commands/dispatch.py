"""Chooses and runs the command, and turns its errors into a message and an exit status."""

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
from gpu_health.common.text import PROGRAM
from gpu_health.config.arguments import COMMANDS, VERSION, HelpWanted

_FEATURES = ("doctor", "kubernetes", "qualify", "slurm")  # the commands that have their own package


def load_command(name: str) -> ModuleType:
    """Imports a command's module. Each is imported only when it is needed, so that every command starts quickly."""
    return importlib.import_module(f"gpu_health.{name}.command" if name in _FEATURES else f"gpu_health.commands.{name}")


def _takes_a_value(flag: str) -> bool:
    from gpu_health.config.loading import SETTINGS  # It is slow to import, and is seldom needed here.

    return not any(flag == f"--{setting.flag}" and not setting.kind for setting in SETTINGS.values())


def _split(arguments: list[str]) -> tuple[str, list[str]]:
    """Returns the command's name and the other arguments. The name may come after flags, and defaults to "daemon"."""
    for place, word in enumerate(itertools.takewhile(lambda word: word != "--", arguments)):
        before = arguments[place - 1] if place else ""
        if word in COMMANDS and not (re.fullmatch(r"--(?!no-)[^=]+", before) and _takes_a_value(before)):
            return word, arguments[:place] + arguments[place + 1 :]
    return "daemon", arguments


def _run(command: str, arguments: list[str], launcher: Launcher) -> int:
    if arguments == ["--version"]:  # The parsers accept --version too, but loading a command is slow.
        print(VERSION)
        return 0
    try:
        status: int = load_command(command).run(arguments, launcher)
    except HelpWanted as wanted:
        print(wanted.parser.format_help(), end="")
        return 0
    return status


def dispatch(arguments: Sequence[str], launcher: Launcher | None) -> int:
    """Runs the command that the arguments name, and returns its exit status."""
    start_up.begin()
    command, rest = _split(list(arguments))
    # Open any closed standard stream, or the next file that is opened would get the stream's descriptor number.
    for name in ("stdin", "stdout", "stderr"):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, "r+"))  # noqa: SIM115
    if reconfigure := getattr(sys.stdout, "reconfigure", None):
        reconfigure(errors="replace")  # A hook may run in the C locale, which can't encode every character.
    try:
        status = _run(command, rest, launcher or Launcher())
        sys.stdout.flush()
    except UserError as error:
        _print_error(str(error))
        return error.status
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        _discard(sys.stdout)
        return 128 + signal.SIGPIPE
    except Exception as error:  # Python would exit with 1, which tells a scheduler that a GPU is bad.
        if command == "daemon":
            raise
        _discard(sys.stdout)
        _print_error(
            f"{error.strerror}" if isinstance(error, OSError) and not error.filename else traceback.format_exc()
        )
        return CannotTell.status
    finally:
        start_up.end()
    return status


def _print_error(text: str) -> None:
    try:
        print(f"{PROGRAM}: {text}", file=sys.stderr, flush=True)
    except OSError:
        _discard(sys.stderr)


def _discard(stream: TextIO) -> None:
    """Redirects a stream to /dev/null, so that Python's flush at exit can't fail and change the exit status."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
