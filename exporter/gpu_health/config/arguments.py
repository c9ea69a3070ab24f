"""The argument parser that every command uses, with the commands' descriptions and examples."""

from __future__ import annotations

import argparse
import itertools
import re
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

from gpu_health import __version__
from gpu_health.common.errors import BadSetting
from gpu_health.common.text import PROGRAM, printable, suggestion
from gpu_health.config.values import parse_timeout
from gpu_health.model.selection import parse_names

# The examples at the top of each command's --help: the arguments, and what they do.
EXAMPLES: dict[str, dict[str, str]] = {
    "": {
        "": "serve metrics and a status page on port 9723",
        "--demo": "do the same on eight simulated GPUs",
        "doctor": "find out why your CUDA job fails; needs no root",
        "doctor --job 4711": "find out why a Slurm job died",
        "check": "see which of this node's GPUs can be used",
    },
    "doctor": {
        "": "run it in the job, container and shell where CUDA fails",
        "--log slurm-4711.out": "also explain the error in that log",
        "--job 4711": "say why this Slurm job died, from a login node",
        "--demo": "see what it does, with no GPU",
        "--demo --job 4702": "see the answer for a job, with no Slurm",
    },
    "check": {
        "": "check this node",
        "--url 127.0.0.1:9723": "ask a running daemon",
        "--nodes 'gpu[01-16]'": "check many nodes, with a row for each",
    },
    "history": {
        "--job 4711": "see whether the hardware made this job fail",
        "--job 4711 --nodes 'gpu[01-16]'": "ask many nodes, and name the first cause",
        "--gpus 3 --since 7d": "show the last week of one card",
    },
    "explain": {
        "gpu_lost": "print a reason's runbook",
        "79": "explain an Xid",
    },
    "probe": {
        "": "try every idle GPU",
        "--reserved --gpus 3": "try a repaired GPU on a drained node",
    },
    "qualify": {
        "--gpus 3": "test one repaired GPU for a minute",
        "--for 8h": "run a burn-in test on every GPU",
        "--demo": "see what it does, with no GPU",
    },
    "pause": {
        "-- nvidia-smi -r -i 3": "pause until the reset ends",
        "--for 10m": "pause for 10 minutes, or until resume",
    },
    "clear": {
        "--gpus 3": "clear one GPU's faults",
        "": "clear all the faults of the node",
        "--recurring --gpus 3": "also end its fault_recurring",
    },
    "bundle": {"--gpus 3 --output gpu3.tar.gz": "write a file for a support ticket"},
    "slurm": {"check-settings": "check slurm-hooks.conf and slurm.conf, and show the lines to change"},
    "kubernetes": {
        "--taint --dry-run": "log what the controller would do, and change nothing",
        "--clean-up --namespace gpu-health": "clean up after an uninstall",
    },
    "completion": {
        "bash": "save as ~/.local/share/bash-completion/completions/gpu-health-exporter",
        "zsh": "save as _gpu-health-exporter, in a folder on $fpath",
        "fish": "save as ~/.config/fish/completions/gpu-health-exporter.fish",
    },
}


VERSION = f"{PROGRAM} {__version__}"
COMMANDS = {  # --help lists the commands in this order, with the most used first.
    "doctor": "Explain why CUDA work fails, or would fail, in the current environment.",
    "check": "Say whether the GPUs are fit for jobs, for a scheduler or a person.",
    "history": "Say what happened to a GPU, a job or a pod, and whether the hardware was at fault.",
    "explain": "Print a reason's runbook, or what an Xid means. It needs no network and no GPU.",
    "probe": "Try a real CUDA context on GPUs now, for example before a job or after a repair.",
    "qualify": "Test the memory, transfers and arithmetic of idle GPUs, for example after a repair.",
    "pause": "Make the daemon release the driver, so that you can reset a GPU or change MIG.",
    "resume": "End every pause.",
    "clear": "Make the daemon forget faults after a repair. The error counts are kept.",
    "bundle": "Collect the details that a vendor needs about a card in one file.",
    "report": "Check this exporter against the real driver, and write a report for the developers.",
    "slurm": "Run one of Slurm's hooks, or check their settings.",
    "kubernetes": "Run the controller that gives GPU nodes a condition, Events and, if asked, a taint.",
    "completion": "Print the script that completes commands and flags in a shell.",
}
# The words that pydantic accepts as a boolean.
_BOOLEAN_WORDS = {"true", "false", "t", "f", "yes", "no", "y", "n", "on", "off", "1", "0"}

T = TypeVar("T")


class HelpWanted(Exception):
    """Raised for --help.

    It carries the command's parser, so that the caller can print the help or build completions.
    """

    def __init__(self, parser: Parser) -> None:
        self.parser = parser


class Parser(argparse.ArgumentParser):
    """An argument parser that shows examples in its help, and raises BadSetting for a bad command line."""

    def __init__(self, command: str = "", description: str = "", epilog: str = "", usage: str = "[flags]") -> None:
        super().__init__(
            prog=f"{PROGRAM} {command}".strip(),
            usage=f"%(prog)s {usage}",
            description=f"{description or COMMANDS[command]}\n\n{_examples(command)}".rstrip(),
            epilog=epilog,
            formatter_class=lambda prog: argparse.RawDescriptionHelpFormatter(prog, max_help_position=30),
            add_help=False,
            allow_abbrev=False,  # A flag added later could break an abbreviation that a script relies on.
        )
        # These two flags are hidden, so that each command's help begins with its own flags. The program's usage line
        # names them.
        self.add_argument("-h", "--help", action="help", help=argparse.SUPPRESS)
        self.add_argument("--version", action="version", version=VERSION, help=argparse.SUPPRESS)

    def arguments(self) -> list[argparse.Action]:
        return self._actions

    def print_help(self, file: object = None) -> NoReturn:
        raise HelpWanted(self)

    def add_gpus(self, help: str, instances: bool = False) -> None:
        help += " Name a GPU by index, UUID, PCI address or /dev/nvidiaN."
        help += " Name a MIG instance by UUID." if instances else ""
        names = checked(lambda text: parse_names(text, instances))
        self.add_argument("--gpus", action="extend", type=names, default=[], metavar="GPUS", help=help)

    def add_timeout(self, default: float = 45, subject: str = "the command") -> None:
        self.add_argument(
            "--timeout",
            type=checked(parse_timeout),
            default=default,
            metavar="DURATION",
            help=f"How long {subject} may take. Default: {default:g}s.",
        )

    def add_format(self) -> None:
        self.add_argument(
            "--format",
            type=str.lower,
            choices=("text", "json"),
            default="text",
            help="The output format. Default: text.",
        )

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        for word in args:
            # Given --flag=--, argparse would silently drop the value, and skip the check of the flag's type.
            if word.startswith("--") and word.partition("=")[2] == "--":
                self.error(f"{word.partition('=')[0]}: expected a value, not '--'")
        return super().parse_known_args(self._with_explicit_switch_values(args), namespace)

    def _with_explicit_switch_values(self, words: list[str]) -> list[str]:
        """Adds "=true" to each switch that is not followed by a boolean.

        A switch may take a value, so argparse would otherwise read the 79 in `explain --demo 79` as the value of
        --demo.
        """
        if all(action.option_strings for action in self._actions):
            return words
        switches = {flag for action in self._actions if action.nargs == "?" for flag in action.option_strings}
        return [
            f"{word}=true" if word in switches and following.lower() not in _BOOLEAN_WORDS else word
            for word, following in itertools.pairwise([*words, ""])
        ]

    def error(self, message: str) -> NoReturn:
        if unknown := re.match(r"unrecognized arguments: ([^\s=]+)", message):
            flags = [flag for action in self._actions for flag in action.option_strings]
            message = f"{unknown[1]} is not a flag or a command{suggestion(unknown[1], [*flags, *COMMANDS])}"
        raise BadSetting(printable(message.removeprefix("argument "), 400))


def _examples(command: str) -> str:
    rows = {" ".join(filter(None, (PROGRAM, command, words))): use for words, use in EXAMPLES.get(command, {}).items()}
    return "\n".join(f"  {line:{max(map(len, rows))}}  # {use}" for line, use in rows.items())


def checked(parse: Callable[[str], T]) -> Callable[[str], T]:
    """Turns a parsing function into an argparse type that keeps the function's own error message."""

    def convert(text: str) -> T:
        try:
            return parse(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(f"{error}, not {text!r}") from None

    return convert
