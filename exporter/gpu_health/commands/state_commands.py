"""What `pause`, `resume` and `clear` share: finding the state folder, and saying what is wrong with it."""

from __future__ import annotations

import argparse
import contextlib
import sys
from collections.abc import Iterator

from gpu_health.common.errors import BadSetting, UserError
from gpu_health.common.text import printable
from gpu_health.config import loading
from gpu_health.config.arguments import Parser
from gpu_health.config.settings import Settings
from gpu_health.state.folder import StateFolder


def parse(parser: Parser, argv: list[str]) -> tuple[argparse.Namespace, StateFolder, Settings]:
    loading.add_flags(parser, shown=False)
    arguments = parser.parse_args(argv)
    settings = loading.load(arguments)
    if settings.demo and not settings.state_dir:  # the usual folder is a real daemon's
        raise BadSetting("--demo: give the demo's --state.dir too, as the fixes on its page do")
    return arguments, StateFolder(settings.state_path), settings


def say(text: str) -> None:
    print(text, file=sys.stderr)  # standard output is the paused command's


@contextlib.contextmanager
def plain_errors(folder: StateFolder) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        hint = "; run this as root or as the daemon's user" if isinstance(error, PermissionError) else ""
        reason = "it is not a folder" if isinstance(error, FileExistsError) else error.strerror or error
        raise UserError(f"the state folder {printable(folder.path, 4096)}: {reason}{hint}") from None
