"""The runbooks, for reading offline. A wheel carries a copy of docs/runbooks, and a checkout has the folder itself."""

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
    """Sorted, and without `.md`: one for each reason and each alert."""
    return sorted(_files())


def read(name: str) -> str:
    """Its Markdown. Raises KeyError for anything that is not in `names()`, so a name may come from anyone."""
    return _files()[name].read_text(encoding="utf-8")


def shared_steps(page: str) -> list[str]:
    """The sections of the folder's README that this page links to, such as how to drain a node."""
    linked = re.findall(r"\(README\.md#([\w-]+)\)", page)
    sections = re.split(r"(?m)^(?=## )", (_folder() / "README.md").read_text(encoding="utf-8"))[1:]
    return [
        text.rstrip() + "\n" for text in sections if text[3:].partition("\n")[0].lower().replace(" ", "-") in linked
    ]
