"""Finds out whether a program runs one of the hooks. Scripts are only read, and never run."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from gpu_health.common.files import read_text
from gpu_health.slurm.conf_files import matching_files

_MAX_FILES = 200  # the most files that are read for one program
_SHELL = re.compile(r"#!.*\b(?:ba|da|k|z)?sh\b")
_OUR_SCRIPT = re.compile(r'^sh "\$\{self%/\*\}/run-hook" (\w+) ', re.MULTILINE)
_ASSIGNMENT = re.compile(r"(\w+)=(.*)", re.DOTALL)
_VARIABLE = re.compile(r"\$(\w+)|\$\{(\w+)\}")
_KEYWORDS = {"if", "then", "elif", "else", "fi", "do", "done", "!", "{", "}", "export", "readonly", "local"}
# These commands start no other program.
_PLAIN = {
    *(":", "[", "[[", "test", "true", "false", "exit", "set", "cd", "umask", "echo", "printf", "logger", "date"),
    *("sleep", "cat", "mkdir", "rm", "touch", "chmod", "chown", "sync", "nvidia-smi"),
}
# The signs that a script looks at the exit status of its commands.
_CHECKS_STATUS = re.compile(r"\$\?|\$\{\?|\bset\s+(?:-\w*e|-o\s+errexit)|\A#!.*\s-\w*e")
_IGNORES_STATUS = re.compile(r"\|\|\s*(?:true|:|exit\s+0)\s*(?:$|;)|[^&>]&\s*$")
_USES_STATUS = re.compile(r"^\s*exec\s|\bif\s|\|\|")


class Command(NamedTuple):
    """One command of a shell script."""

    words: list[str]  # The script's own simple variables are filled in.
    number: int
    line: str


class Call(NamedTuple):
    """How a program reaches a hook."""

    hook_file: Path | None  # the hook's script, or None if the program starts the exporter itself
    settings_file: str = ""  # the hook's argument
    loses_status_at: str = ""  # the file and the line at which a script ignores the hook's exit status


def why_unusable(path: Path) -> str:
    """Returns why root can't run this file, or "" if root can or if this user can't tell."""
    try:
        mode = path.stat().st_mode
    except PermissionError:
        return ""
    except (OSError, ValueError):
        return "does not exist"
    if not path.is_file():
        return "is not a file"
    return "" if mode & 0o111 else "is not executable"


def hook_of(path: Path) -> str:
    """Returns which of the hooks' scripts this file is, under any name, or "" if it is none of them."""
    found = _OUR_SCRIPT.search(_text(path))
    return found[1] if found else ""


def cannot_call_anything(path: Path) -> bool:
    """Says whether the program certainly starts no hook. For most programs that can't be known."""
    if os.path.realpath(path) in ("/bin/true", "/usr/bin/true"):
        return True
    text = _text(path)
    is_simple = bool(_SHELL.match(text)) and "$(" not in text and "`" not in text
    return is_simple and all(_is_plain(command) for command in _commands(text))


def find_call(path: Path, hook: str, seen: set[Path] | None = None) -> Call | None:
    """Returns how the program runs the hook, also through other scripts. Returns None if no such call can be seen."""
    seen = set() if seen is None else seen
    if path in seen or len(seen) >= _MAX_FILES:
        return None
    seen.add(path)
    if found := hook_of(path):
        return Call(Path(os.path.realpath(path))) if found == hook else None
    commands = list(_commands(text := _text(path)))
    for command in commands:
        if not _is_plain(command) and (call := _call_in(command.words, hook, seen)):
            if _loses_status(text, command, commands[-1]):
                return call._replace(loses_status_at=f"{path}:{command.number}")
            return call
    return None


def _loses_status(script: str, command: Command, last: Command) -> bool:
    """Says whether the script clearly goes on, or exits with 0, after the command has failed."""
    if not _SHELL.match(script) or command.words[0] == "for":  # The call is in the loop's body, which is not followed.
        return False
    ends_script = command is last or (command.number == last.number and not re.search("[;|]", command.line))
    is_used = ends_script or _CHECKS_STATUS.search(script) or _USES_STATUS.search(command.line)
    return bool(_IGNORES_STATUS.search(command.line)) or not is_used


def _call_in(words: list[str], hook: str, seen: set[Path]) -> Call | None:
    for place, word in enumerate(words):
        rest = words[place + 1 :]
        if os.path.basename(word) == "gpu-health-exporter" and rest[:2] == ["slurm", hook]:
            return Call(None, _path_at_start(rest[2:]))
        pattern = f"{word}/*" if place and os.path.basename(words[0]) == "run-parts" else word
        for program in matching_files(Path("/"), pattern) if word.startswith("/") else ():
            is_run_by_shell = place and os.path.basename(words[place - 1]) in (".", "source", "sh", "bash")
            if (is_run_by_shell or not why_unusable(program)) and (call := find_call(program, hook, seen)):
                return call._replace(settings_file=_path_at_start(rest)) if hook_of(program) else call
    return None


def _path_at_start(words: list[str]) -> str:
    return words[0] if words and words[0].startswith("/") else ""


def _is_plain(command: Command) -> bool:
    return os.path.basename(command.words[0]) in _PLAIN


def _text(path: Path) -> str:
    """Returns the text of a script, or "" for a binary program or a file that can't be read."""
    text = read_text(path) if os.path.isfile(path) else ""
    return "" if "\0" in text else text


def _commands(text: str) -> Iterator[Command]:
    """Yields the commands of a shell script, as far as they can be found without a shell."""
    variables: dict[str, str] = {}
    for number, line in enumerate(text.split("\n"), 1):
        for written in _split(line):
            words = [_VARIABLE.sub(lambda name: variables.get(name[1] or name[2], name[0]), word) for word in written]
            while words and (words[0] in _KEYWORDS or _ASSIGNMENT.fullmatch(words[0])):
                if assignment := _ASSIGNMENT.fullmatch(words.pop(0)):
                    variables[assignment[1]] = assignment[2][:4096]
            if words:
                yield Command(words, number, line)


def _split(line: str) -> list[list[str]]:
    """Returns the words of each command on a line, without the redirections."""
    line = re.sub(r"(?:^|\s)#.*|\\$|[0-9&]?>>?\s*&?[^\s;|&]+", "", line)
    lexer = shlex.shlex(line, posix=True, punctuation_chars=";&|()")
    lexer.whitespace_split, lexer.commenters = True, ""
    try:
        words = list(lexer)
    except ValueError:  # A quote goes on in the next line.
        words = line.split()
    commands: list[list[str]] = [[]]
    for word in words:
        if word.strip(";&|()"):
            commands[-1].append(word)
        else:
            commands.append([])
    return commands
