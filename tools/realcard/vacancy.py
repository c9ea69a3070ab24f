"""Finds the GPUs on which the kit may make contexts. A bad verdict alone does not exclude a GPU."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Sequence

from tools.realcard import status
from tools.realcard.probe_child import ProbeChild
from tools.realcard.session import Session, Skipped, wait_for
from tools.realcard.status import Document

# A rule takes the status document, a target's UUID and the value of --reserved. It returns why the target must not be
# used, or "" if it may be used.
Rule = Callable[[Document, str, bool], str]


def read_status(session: Session) -> Document:
    """Returns the status document from a new poll, without running a probe."""
    return dict(json.loads(session.run(session.exporter("check", "--probe.interval=0", "--format=json")).output))


def _visibility_test(session: Session) -> Callable[[str], bool]:
    """Returns a function that says whether CUDA_VISIBLE_DEVICES includes a UUID.

    A probe process is asked, because only CUDA knows which GPUs the numbers in that variable mean.
    """
    if "CUDA_VISIBLE_DEVICES" not in os.environ:
        return lambda uuid: True
    if session.visible is None:
        child = ProbeChild(session, None)
        session.visible = child.list_devices()
        child.end()
    visible = session.visible
    return lambda uuid: status.digits(uuid) in visible


def obstacles(session: Session, document: Document, rule: Rule) -> dict[str, str]:
    """Returns, for each visible target, why the kit must not use it, or "" if the kit may."""
    return {
        uuid: rule(document, uuid, session.reserved)
        for uuid in filter(_visibility_test(session), status.targets(document))
    }


def described(found: dict[str, str]) -> str:
    return (
        "; ".join(f"{uuid}: {why}" for uuid, why in found.items() if why)
        or "NVML lists no GPU that is visible to the kit"
    )


def _wait(session: Session, rule: Rule, is_enough: Callable[[list[str]], bool]) -> tuple[Document, list[str]]:
    """Reads the status until enough targets are free, and skips the step if that does not happen soon.

    One reading is not enough, because the driver still lists a process of the kit for a moment after its end.
    """
    found: dict[str, str] = {}

    def attempt() -> tuple[Document, list[str]] | None:
        nonlocal found
        document = read_status(session)
        found = obstacles(session, document, rule)
        vacant = [uuid for uuid, why in found.items() if not why]
        return (document, vacant) if is_enough(vacant) else None

    if result := wait_for(attempt, 1 if session.quick else 5):
        return result
    raise Skipped(f"no context was made: {described(found)}")


def find(session: Session, rule: Rule = status.why_no_load) -> tuple[Document, list[str]]:
    """Returns the status document and the UUIDs of the targets that may be used. Skips the step if there are none."""
    return _wait(session, rule, bool)


def confirm(session: Session, uuids: Sequence[str], rule: Rule = status.why_no_load) -> None:
    """Skips the step if someone has begun to use these targets.

    Call this just before making a context, because a job may have arrived in the seconds that CUDA takes to start.
    """
    _wait(session, rule, lambda vacant: set(uuids) <= set(vacant))
