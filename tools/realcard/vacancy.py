"""Finds the GPUs on which the kit may make contexts of its own, whatever the verdict says of their health."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Sequence

from tools.realcard import status
from tools.realcard.probe_child import ProbeChild
from tools.realcard.session import Session, Skipped, wait_for
from tools.realcard.status import Document

Rule = Callable[[Document, str, bool], str]  # given a target's UUID and --reserved: why not, or nothing


def look(session: Session) -> Document:
    """The status document, from a fresh poll and no probe."""
    return dict(json.loads(session.run(session.exporter("check", "--probe.interval=0", "--format=json")).output))


def _ours(session: Session) -> Callable[[str], bool]:
    """Only CUDA can say which GPUs the numbers in CUDA_VISIBLE_DEVICES mean."""
    if "CUDA_VISIBLE_DEVICES" not in os.environ:
        return lambda uuid: True
    if session.visible is None:
        child = ProbeChild(session, None)
        session.visible = child.list_devices()
        child.end()
    visible = session.visible
    return lambda uuid: status.digits(uuid) in visible


def obstacles(session: Session, document: Document, rule: Rule) -> dict[str, str]:
    """For each target that is ours: why it is to be left alone, or nothing."""
    return {uuid: rule(document, uuid, session.reserved) for uuid in filter(_ours(session), status.targets(document))}


def described(found: dict[str, str]) -> str:
    return "; ".join(f"{uuid}: {why}" for uuid, why in found.items() if why) or "NVML lists no GPU that is ours"


def _wait(session: Session, rule: Rule, is_enough: Callable[[list[str]], bool]) -> tuple[Document, list[str]]:
    """The driver goes on showing a process of ours for a moment after its end, so one look is not enough."""
    found: dict[str, str] = {}

    def attempt() -> tuple[Document, list[str]] | None:
        nonlocal found
        document = look(session)
        found = obstacles(session, document, rule)
        vacant = [uuid for uuid, why in found.items() if not why]
        return (document, vacant) if is_enough(vacant) else None

    if result := wait_for(attempt, 1 if session.quick else 5):
        return result
    raise Skipped(f"no context was made: {described(found)}")


def find(session: Session, rule: Rule = status.why_no_load) -> tuple[Document, list[str]]:
    """What was seen, and the UUIDs of the targets that may be used. Skips the step if there is none."""
    return _wait(session, rule, bool)


def confirm(session: Session, uuids: Sequence[str], rule: Rule = status.why_no_load) -> None:
    """For just before a context, since CUDA takes seconds to start. Skips the step if someone has come meanwhile."""
    _wait(session, rule, lambda vacant: set(uuids) <= set(vacant))
