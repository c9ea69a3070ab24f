"""What the commands' argument parsers share.

What most people run. Each command's --help opens with its rows: the arguments, and what they are for.
"""

from __future__ import annotations

import argparse
import itertools
import re
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

from gpu_health import __version__
from gpu_health.common.errors import BadSetting
from gpu_health.common.text import printable, suggestion
from gpu_health.config.values import parse_timeout
from gpu_health.model.selection import parse_names

EXAMPLES: dict[str, dict[str, str]] = {
    "": {
        "": "serve metrics and a status page on port 9723",
        "--demo": "the same on eight simulated GPUs",
        "doctor": "find out why your CUDA job fails; needs no root",
        "check": "see which of this node's GPUs can be used",
    },
    "doctor": {
        "": "run it in the job, container and shell that fails",
        "--log slurm-4711.out": "also answer the error in that log",
        "--demo": "see what it does, with no GPU",
    },
    "check": {
        "": "look at this node",
        "--url 127.0.0.1:9723": "ask its daemon",
        "--nodes 'gpu[01-16]'": "a row for each node",
    },
    "history": {
        "--job 4711": "was it the hardware?",
        "--gpus 3 --since 7d": "one card's week",
    },
    "explain": {
        "gpu_lost": "a reason's runbook",
        "79": "an Xid",
    },
    "probe": {
        "": "try every idle GPU",
        "--reserved --gpus 3": "after a repair, on a drained node",
    },
    "qualify": {
        "--gpus 3": "a minute on one repaired GPU",
        "--for 8h": "a burn-in of every GPU",
        "--demo": "see what it does, with no GPU",
    },
    "pause": {
        "-- nvidia-smi -r -i 3": "for as long as the reset takes",
        "--for 10m": "until then, or until resume",
    },
    "clear": {
        "--gpus 3": "one GPU's faults",
        "": "the whole node's",
    },
    "bundle": {"--gpus 3 --output gpu3.tar.gz": "for the ticket"},
    "slurm": {"check-settings": "after changing slurm-hooks.conf"},
    "kubernetes": {
        "--taint --dry-run": "log what it would do",
        "--clean-up --namespace gpu-health": "after an uninstall",
    },
    "completion": {
        "bash": "for ~/.local/share/bash-completion/completions/gpu-health-exporter",
        "zsh": "for _gpu-health-exporter, in a folder on $fpath",
        "fish": "for ~/.config/fish/completions/gpu-health-exporter.fish",
    },
}


PROGRAM = "gpu-health-exporter"
VERSION = f"{PROGRAM} {__version__}"
COMMANDS = {  # in the order of --help: what most people need comes first
    "doctor": "Explain why CUDA work fails, or would fail, in this very environment.",
    "check": "Give one verdict, for a scheduler or a person.",
    "history": "Say what happened to a GPU, a job or a pod, and whether it was the hardware.",
    "explain": "Print a reason's runbook, or what an Xid means. It needs no network and no GPU.",
    "probe": "Try a real CUDA context on GPUs now, as before a job or after a repair.",
    "qualify": "Test idle GPUs in depth, as after a repair: memory, transfers and arithmetic.",
    "pause": "Make the daemon let go of the driver, as a GPU reset or a MIG change needs.",
    "resume": "End every pause.",
    "clear": "Make the daemon forget faults, after a repair. Counts stay.",
    "bundle": "Write what a vendor asks for about a card to one file.",
    "report": "Check this exporter against the real driver, and write a report that can be sent in.",
    "slurm": "Run one of Slurm's hooks, or check their settings.",
    "kubernetes": "Run the controller that gives GPU nodes a condition, Events and, if asked, a taint.",
    "completion": "Print the script that completes commands and flags in a shell.",
}
_TRUTHS = {"true", "false", "t", "f", "yes", "no", "y", "n", "on", "off", "1", "0"}  # as pydantic reads them

T = TypeVar("T")


class HelpWanted(Exception):
    """Carries the parser out of a command, to be printed or to be read for completion."""

    def __init__(self, parser: Parser) -> None:
        self.parser = parser


class Parser(argparse.ArgumentParser):
    def __init__(self, command: str = "", description: str = "", epilog: str = "", usage: str = "[flags]") -> None:
        super().__init__(
            prog=f"{PROGRAM} {command}".strip(),
            usage=f"%(prog)s {usage}",
            description=f"{description or COMMANDS[command]}\n\n{_examples(command)}".rstrip(),
            epilog=epilog,
            formatter_class=lambda prog: argparse.RawDescriptionHelpFormatter(prog, max_help_position=30),
            add_help=False,
            allow_abbrev=False,  # or a later flag could break someone's abbreviation
        )
        # The program's usage names these two, so that each command's list can begin with its own flags.
        self.add_argument("-h", "--help", action="help", help=argparse.SUPPRESS)
        self.add_argument("--version", action="version", version=VERSION, help=argparse.SUPPRESS)

    def arguments(self) -> list[argparse.Action]:
        return self._actions

    def print_help(self, file: object = None) -> NoReturn:
        raise HelpWanted(self)

    def add_gpus(self, help: str, instances: bool = False) -> None:
        help += " By index, UUID, PCI address or /dev/nvidiaN." + (" MIG instances by UUID." if instances else "")
        names = checked(lambda text: parse_names(text, instances))
        self.add_argument("--gpus", action="extend", type=names, default=[], metavar="GPUS", help=help)

    def add_timeout(self, default: float = 45) -> None:
        self.add_argument(
            "--timeout",
            type=checked(parse_timeout),
            default=default,
            metavar="DURATION",
            help=f"How long it may take. Default: {default:g}s.",
        )

    def add_format(self) -> None:
        self.add_argument("--format", type=str.lower, choices=("text", "json"), default="text", help="Default: text.")

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        for word in args:
            if word.startswith("--") and word.partition("=")[2] == "--":  # argparse would drop it, unchecked
                self.error(f"{word.partition('=')[0]}: expected a value, not '--'")
        return super().parse_known_args(self._with_switches_closed(args), namespace)

    def _with_switches_closed(self, words: list[str]) -> list[str]:
        """A switch may be given a value, so argparse would take the 79 of `explain --demo 79` for it."""
        if all(action.option_strings for action in self._actions):
            return words
        switches = {flag for action in self._actions if action.nargs == "?" for flag in action.option_strings}
        return [
            f"{word}=true" if word in switches and following.lower() not in _TRUTHS else word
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
    """An argument type that keeps the parser's own explanation."""

    def convert(text: str) -> T:
        try:
            return parse(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(f"{error}, not {text!r}") from None

    return convert
