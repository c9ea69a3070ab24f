"""The `completion` command, which prints a shell completion script that is built from the commands' parsers."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from typing import Any, Literal, get_args, get_origin

import shtab

from gpu_health.children.launcher import Launcher
from gpu_health.commands import runbooks
from gpu_health.commands.dispatch import load_command
from gpu_health.common.text import PROGRAM
from gpu_health.config import loading
from gpu_health.config.arguments import COMMANDS, HelpWanted, Parser
from gpu_health.config.settings import Settings
from gpu_health.model.reasons import REASONS
from gpu_health.model.verdicts import STATES

# Remove the flag from a word such as --config.file=a. With shtab's own code, fish would treat the flag as part of the
# path.
_FISH_VALUE = "(commandline -ct | string replace -r -- '^--[^=]*=' '')"
_FILE = shtab.FILE | {"fish": f"(__fish_complete_path {_FISH_VALUE})"}
_FOLDER = shtab.DIRECTORY | {"fish": f"(__fish_complete_directories {_FISH_VALUE})"}
# The keys are the placeholders that the help shows for a flag's value.
_PATHS = {"FILE": _FILE, "PATH": _FILE, "SOCKET": _FILE, "FOLDER": _FOLDER}

# Bash splits words at = and :, as in --format=json or --url gpu1:9723, and shtab would treat the pieces as separate
# arguments. This wrapper joins the pieces again. The exception is --flag=value, which becomes the two words --flag and
# value, so that shtab can complete the value.
_BASH_JOINING = """
_gpu_health_exporter() {
  local word words=() joins=
  for word in "${COMP_WORDS[@]:0:COMP_CWORD+1}"; do
    if [[ $word == = && ${words[-1]} == --* ]]; then
      words+=("") joins=1
    elif [[ $word == [=:] ]]; then
      words[-1]+=$word joins=1
    elif [[ $joins && $word ]]; then
      words[-1]+=$word joins=
    else
      words+=("$word") joins=
    fi
  done
  local COMP_WORDS=("${words[@]}") COMP_CWORD=$((${#words[@]} - 1))
  _shtab_gpu_health_exporter
}
complete -o bashdefault -F _gpu_health_exporter gpu-health-exporter
"""


def run(argv: list[str], launcher: Launcher) -> int:
    parser = Parser(
        "completion", usage="{bash,zsh,fish}", epilog="The deb and rpm packages already install these scripts."
    )
    parser.add_argument("shell", choices=("bash", "zsh", "fish"), help="The shell that will use the script.")
    loading.add_flags(parser, shown=False)  # Every command accepts the daemon's flags.
    arguments = parser.parse_args(argv)
    # Shells run this command when they start, so a bad environment variable must not make it fail.
    loading.load(arguments, environment={})
    print(script(arguments.shell))
    return 0


def script(shell: str) -> str:
    """Returns the completion script for a shell."""
    program = argparse.ArgumentParser(PROGRAM)
    program.add_argument("--version", action="store_true", help="Print the version.")
    _copy_arguments(parser_of("daemon"), program, shell)
    commands = program.add_subparsers()
    for name, summary in COMMANDS.items():
        _copy_arguments(parser_of(name), commands.add_parser(name, help=summary), shell)
    return shtab.complete(program, shell) + (_BASH_JOINING if shell == "bash" else "")


def parser_of(command: str) -> Parser:
    """Returns the parser that a command uses for --help, so a new command or flag needs no change in this module."""
    try:
        load_command(command).run(["--help"], Launcher())
    except HelpWanted as wanted:
        return wanted.parser
    raise AssertionError(f"{command} has no --help")


def _copy_arguments(real: Parser, outline: argparse.ArgumentParser, shell: str) -> None:
    """Copies a command's arguments from its parser, `real`, to the parser that shtab reads, `outline`.

    Arguments that the help hides are skipped. Each copy gets the values that the shell should offer.
    """
    for action in real.arguments():
        if action.help == argparse.SUPPRESS:
            continue
        if action.nargs == 0 or action.metavar == "BOOL":
            outline.add_argument(*action.option_strings, action="store_true", help=action.help)
            continue
        # For zsh, an = after a flag means that the value may follow an = or be the next word.
        names = [flag + "=" * (shell == "zsh") for flag in action.option_strings] or [action.dest]
        copy = outline.add_argument(*names, action="append", choices=_choices(action) or None, help=action.help)
        if paths := _PATHS.get(str(action.metavar or action.dest).upper()):
            copy.complete = paths  # type: ignore[attr-defined]


def _choices(action: argparse.Action) -> Sequence[str]:
    if action.dest in Settings.model_fields:
        return _literals(Settings.model_fields[action.dest].annotation)
    if action.dest == "fail_on":
        return [*STATES, *REASONS]
    if action.metavar == "REASON | XID":
        return runbooks.names()
    return list(action.choices or ())


def _literals(kind: Any) -> list[str]:
    """Returns the fixed words that a setting of this type accepts."""
    if get_origin(kind) is Literal:
        return list(get_args(kind))
    if get_origin(kind) is dict:  # A dict setting takes KEY=VALUE pairs, which can't be completed.
        return []
    return [word for part in get_args(kind) for word in _literals(part)]
