"""Reads a YAML file, and accepts a byte order mark, Windows line endings and tabs.

Every scalar stays text, so `off`, `010` and `1:30` stay as typed.
"""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Any

import yaml

from gpu_health.common.errors import BadSetting
from gpu_health.common.files import decode_text
from gpu_health.common.text import printable

LARGEST = 2**20
MAX_VALUES = 10_000  # the most values in a file, after its aliases are expanded
DEEPEST = 16


class _Refused(Exception):
    """Raised for valid YAML that is not acceptable as a config file."""

    def __init__(self, problem: str, mark: Any) -> None:
        self.problem, self.line = problem, mark.line + 1


class _Loader(yaml.SafeLoader):
    """A YAML loader that stops as soon as a document is too large or too deeply nested."""

    depth = nodes = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self.depth += 1
        self.nodes += 1
        _check_size(self.depth, self.nodes, self.get_mark())
        try:
            return super().compose_node(parent, index)
        finally:
            self.depth -= 1


def _check_size(depth: int, values: int, mark: Any) -> None:
    if depth > DEEPEST or values > 2 * MAX_VALUES:
        raise _Refused(f"the file expands past the limit of {MAX_VALUES} values or {DEEPEST} levels", mark)


class _Converter:
    """Turns YAML nodes into dicts, lists and strings. It refuses repeated keys, and aliases that expand too far."""

    def __init__(self) -> None:
        self._values = 0

    def __call__(self, node: yaml.Node, depth: int = 0) -> Any:
        self._values += 1
        _check_size(depth, self._values, node.start_mark)
        if isinstance(node, yaml.ScalarNode):
            return None if node.tag.endswith(":null") else node.value
        if isinstance(node, yaml.SequenceNode):
            return [self(each, depth + 1) for each in node.value]
        merged: dict[str, Any] = {}
        mapping: dict[str, Any] = {}
        for key, value in node.value:
            self._values += 1
            converted = self(value, depth + 1)
            if not isinstance(key, yaml.ScalarNode):
                raise _Refused("a key must be plain text", key.start_mark)
            if key.tag.endswith(":merge") and isinstance(converted, dict):
                merged |= converted
            elif key.value in mapping:
                raise _Refused(f"{printable(key.value)} is given twice", key.start_mark)
            else:
                mapping[key.value] = converted
        return merged | mapping


def _read_text(path: Path) -> str:
    try:
        text = decode_text(read_small_file(path))
    except ValueError as error:
        raise BadSetting(f"{path}: {error}") from None
    # Treat tabs as spaces, and also the no-break spaces in text that was copied from a web page.
    return re.sub(r"\r\n?", "\n", text.rstrip("\x1a")).replace("\xa0", " ").replace("\t", "  ")


def read_small_file(path: Path) -> bytes:
    """Returns the content of a file or pipe. Raises BadSetting if it can't be read, or is larger than 1 MiB."""
    try:
        with open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK)) as file:
            # The file was opened without blocking, so that a pipe with no writer does not hang. Reads must block, to
            # wait for a pipe that has a writer.
            os.set_blocking(file.fileno(), True)
            data = file.read(LARGEST + 1)
    except OSError as error:
        raise BadSetting(f"{printable(path, 4096)}: {error.strerror}") from None
    if len(data) > LARGEST:
        raise BadSetting(f"{printable(path, 4096)}: the file is larger than the limit of 1 MiB")
    return data


def read_mapping(path: Path) -> dict[str, Any]:
    """Returns the file's top-level mapping. Raises BadSetting with the file's name and the cause of any error."""
    text = _read_text(path)
    try:
        documents = [_Converter()(node) for node in yaml.compose_all(text, _Loader)]
    except _Refused as refusal:
        raise BadSetting(f"{path}: line {refusal.line}: {refusal.problem}") from None
    except yaml.MarkedYAMLError as error:
        began = f" ({error.context}, from line {error.context_mark.line + 1})" if error.context_mark else ""
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise BadSetting(f"{path}: line {line}: {error.problem}{began}") from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise BadSetting(f"{path}: line {line}: this line has a character that YAML doesn't allow") from None
    except (ValueError, OverflowError):
        raise BadSetting(f"{path}: a number in a backslash escape or in a %YAML line is out of range") from None
    documents = [each for each in documents if each is not None]
    if len(documents) > 1:
        raise BadSetting(f"{path}: the file holds several documents; remove the --- between them")
    if documents and not isinstance(documents[0], dict):
        raise BadSetting(f"{path}: expected lines of 'key: value', with a space after the colon")
    return documents[0] if documents else {}
