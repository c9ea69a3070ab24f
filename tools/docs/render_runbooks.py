"""Renders docs/runbooks as the HTML that the daemon serves. `make generate` runs it."""

import html
import json
import posixpath
import re
from collections.abc import Collection
from pathlib import Path

from markdown_it import MarkdownIt

from gpu_health.web.runbook_pages import RENDERED

SOURCES = Path(__file__).resolve().parents[2] / "docs/runbooks"


def plain(markup: str) -> str:
    """Returns the text of some HTML, without the tags."""
    return html.unescape(re.sub(r"<[^>]*>", "", markup))


def render(markdown: str, served: Collection[str]) -> str:
    """Returns one runbook as HTML. A link to a page that the daemon does not serve becomes plain text."""

    def with_anchor(heading: re.Match[str]) -> str:
        # GitHub makes its anchors in the same way.
        anchor = re.sub(r"[^\w -]", "", plain(heading[2]).lower()).replace(" ", "-")
        return f'<{heading[1]} id="{anchor}">{heading[2]}</{heading[1]}>'

    def only_if_served(link: re.Match[str]) -> str:
        path = link[1].partition("#")[0]
        if not path or path in served or "://" in path:
            return link[0]
        return f"{link[2]} (<code>{posixpath.normpath(f'docs/runbooks/{path}')}</code> in the exporter's manual)"

    # With HTML off, a placeholder such as <instance> stays text.
    page: str = MarkdownIt("commonmark", {"html": False}).enable("table").render(markdown)
    page = re.sub(r"<(h[1-6])>(.*?)</\1>", with_anchor, page)
    return re.sub(r'(?s)<a href="([^"]*)"[^>]*>(.*?)</a>', only_if_served, page)


def rendered() -> str:
    """Returns one line of JSON for each runbook, with its file name, its title and its HTML."""
    sources = {path.name: path.read_text(encoding="utf-8") for path in sorted(SOURCES.glob("*.md"))}
    headings = {name: text.partition("\n")[0].removeprefix("# ") for name, text in sources.items()}
    index = "".join(f"- [{heading}]({name})\n" for name, heading in headings.items() if name != "README.md")
    sources["README.md"] += f"\n## All runbooks\n\n{index}"
    return "".join(
        json.dumps([name, headings[name].replace("`", ""), render(text, sources)]) + "\n"
        for name, text in sources.items()
    )


if __name__ == "__main__":
    RENDERED.write_text(rendered(), encoding="utf-8")
