"""Builds HTML for the status page. The functions here escape every text that is not already `Markup`."""

from __future__ import annotations

import html

from gpu_health.model.status import Status
from gpu_health.outputs import phrases


class Markup(str):
    """A string of HTML that is safe to put on the page without escaping."""


def tag(name: str, *content: object, key: str = "", **attributes: str) -> Markup:
    """Returns an HTML element. `name` may include classes, as in div.card.

    The page's script updates the page in place, so it must match each new element to an old one. It matches by the id,
    or else by a `key` that is unique among the siblings, or else by the element's name, first class and position.
    """
    element, *classes = name.split(".")
    attributes |= {"class": " ".join(classes), "data-key": key}
    written = "".join(f' {attribute}="{html.escape(value)}"' for attribute, value in attributes.items() if value)
    inner = "".join(part if isinstance(part, Markup) else html.escape(str(part)) for part in content if part)
    return Markup(f"<{element}{written}>{inner}</{element}>")


def joined(separator: str, parts: list[Markup] | list[str]) -> Markup:
    texts = (part if isinstance(part, Markup) else html.escape(part) for part in parts if part)
    return Markup(html.escape(separator).join(texts))


def moment(iso: str) -> Markup:
    """Renders a time in UTC. The page's script replaces it with the reader's local time."""
    return tag("time", iso.replace("T", " ").replace("Z", " UTC"), datetime=iso)


def moment_and_age(iso: str, status: Status) -> Markup:
    return tag("span.when", moment(iso), " ", tag("span.age", f"({phrases.age(iso, status)} ago)"))
