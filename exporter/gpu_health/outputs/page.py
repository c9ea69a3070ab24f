"""Renders the status page: the verdict, the problems, a card for each GPU, and the recent events."""

from __future__ import annotations

import base64
import hashlib
from collections.abc import Sequence
from pathlib import Path

from gpu_health.common.node_name import node_name
from gpu_health.model.status import EventStatus, Status
from gpu_health.outputs import page_gpus, phrases
from gpu_health.outputs.markup import Markup, joined, moment, moment_and_age, tag
from gpu_health.status import usability
from gpu_health.status.summary import tally

STYLE = (Path(__file__).parent / "page.css").read_text(encoding="utf-8")
_SCRIPT = (Path(__file__).parent / "page.js").read_text(encoding="utf-8")
_SCRIPT_HASH = base64.b64encode(hashlib.sha256(_SCRIPT.encode()).digest()).decode()
_CONTENT_SECURITY_POLICY = (
    "default-src 'none'; img-src data:; style-src 'unsafe-inline'; "
    f"script-src 'sha256-{_SCRIPT_HASH}'; connect-src 'self'"
)
# An open page reloads itself when this hash changes, for example after an upgrade.
_BUILD = hashlib.sha256((STYLE + _SCRIPT).encode()).hexdigest()[:12]
_LINKS = {"runbooks": "docs/runbooks/README.md", "metrics": "metrics", "status.json": "status.json"}
SHOWN_EVENTS = 50


def _event(event: EventStatus, status: Status, is_a_count: bool) -> Markup:
    return tag(
        "li.event",
        moment_and_age(event["time"], status),
        " ",
        tag("span.where", phrases.gpu_name(event) if event["pci_bus_id"] else "Node"),
        " ",
        tag("strong", event["summary"]),
        " ",
        tag("span.detail", event["detail"]),
        # The time of a repeated event changes with each repeat. Its key leaves the time out, so that the page's script
        # updates the row and does not replace it.
        key=f"{'' if is_a_count else event['time']} {event['pci_bus_id']} {event['summary']}",
    )


def _events(
    title: str, events: Sequence[EventStatus], status: Status, cut_short: bool = False, are_counts: bool = False
) -> Markup:
    shown = events[:SHOWN_EVENTS]
    more = tag(
        "p.cut.faint",
        f"Cut short: only the newest {len(shown)} are shown. For older ones, see ",
        tag("a", "history.json", href="history.json"),
        " or run ",
        tag("code", "gpu-health-exporter history"),
        " on the node.",
    )
    return tag(
        "section",
        tag("h2", title),
        shown and (cut_short or len(events) > len(shown)) and more,
        tag("ol.events", *(_event(event, status, are_counts) for event in shown)) if shown else tag("p.faint", "None."),
        id=title.lower().replace(" ", "-"),
    )


def render(status: Status) -> str:
    driver, gpus = status["driver"], status["gpus"]
    versions = driver["version"] and f"driver {driver['version']}, CUDA {driver['cuda_version']}"
    host = status["node"] or ("demo node" if status["demo"] else node_name())
    headline, state = usability.headline(status)
    links = [tag("a", text, href=path) for text, path in _LINKS.items()]
    has_older_xids = sum(len(gpu["xids"]) for gpu in gpus) > len(status["recent_xids"])
    main = tag(
        "main",
        tag(
            "header",
            tag("p.host", host),
            tag(f"h1.headline.{state}", headline),
            tag("p.faint", tally(gpus), " · as of ", tag("span", moment(status["time"]), id="as-of")),
        ),
        page_gpus.problems(status),
        *(tag("p.note", note, key=note) for note in phrases.notes(status)),
        *(page_gpus.condition_block(condition, None, status) for condition in status["conditions"]),
        tag("section", *(page_gpus.card(gpu, status) for gpu in gpus), id="gpus"),
        _events("History", status["history"], status, cut_short=status["history_cut_short"]),
        _events("Recent Xids", status["recent_xids"], status, cut_short=has_older_xids, are_counts=True),
        "earlier_xids" in status and _events("Xids of earlier boots", status["earlier_xids"], status),
        _events("Recent probes", status["recent_probes"], status),
        tag(
            "footer.faint",
            joined(" · ", [f"gpu-health-exporter {status['version']}", versions, *links]),
            id="gpu-health-exporter",
            key=_BUILD,
        ),
    )
    return (
        '<!doctype html><html lang="en"><head><meta charset="utf-8">'
        f'<meta http-equiv="Content-Security-Policy" content="{_CONTENT_SECURITY_POLICY}">'
        '<meta name="viewport" content="width=device-width, initial-scale=1"><link rel="icon" href="data:,">'
        '<noscript><meta http-equiv="refresh" content="5"><style>button { display: none; }</style></noscript>'
        f"{tag('title', f'{headline} · {host}')}<style>{STYLE}</style></head><body>"
        '<p id="stale" hidden><strong role="alert"></strong> <span></span></p>'
        f"{main}<script>{_SCRIPT}</script></body></html>"
    )
