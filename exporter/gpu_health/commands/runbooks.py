"""Reads the runbooks without a network. An installed wheel has a copy of them, and a checkout has docs/runbooks."""

from __future__ import annotations

import re
from pathlib import Path

_PACKAGE = Path(__file__).resolve().parents[1]
_FOLDERS = (_PACKAGE / "runbook_pages", _PACKAGE.parent.parent / "docs/runbooks")


def _folder() -> Path:
    return next(filter(Path.is_dir, _FOLDERS), _FOLDERS[0])


def _files() -> dict[str, Path]:
    return {path.stem: path for path in _folder().glob("*.md") if path.stem != "README"}


def names() -> list[str]:
    """Returns the sorted names of the runbooks, without `.md`. Each reason and each alert has a runbook."""
    return sorted(_files())


def read(name: str) -> str:
    """Returns a runbook's Markdown. Raises KeyError for a name that is not in `names()`, so untrusted input is safe."""
    return _files()[name].read_text(encoding="utf-8")


def shared_steps(page: str) -> list[str]:
    """Returns the sections of the runbooks' README that this page links to, such as how to drain a node."""
    linked = re.findall(r"\(README\.md#([\w-]+)\)", page)
    sections = re.split(r"(?m)^(?=## )", (_folder() / "README.md").read_text(encoding="utf-8"))[1:]
    return [
        text.rstrip() + "\n" for text in sections if text[3:].partition("\n")[0].lower().replace(" ", "-") in linked
    ]
