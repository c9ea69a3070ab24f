"""The step `fields`, which compares each NVML field value with the single call that the worker uses as a fallback."""

from __future__ import annotations

import sys
from collections import defaultdict
from collections.abc import Sequence

from tools.realcard import vacancy
from tools.realcard.asking import HelperProcess
from tools.realcard.session import Failed, Session, Skipped

AGREES, DIFFERS = "agrees", "differs"
BOTH_ZERO = "is zero both ways, which proves little"
NO_SINGLE_CALL = "has no single call that answers"
_TIMES, _PAUSE = 4, 0.015


def finding(field: Sequence[float], single: Sequence[float]) -> str:
    """Returns how the field's values compare with the single call's values. They agree if their ranges overlap."""
    if not single:
        return NO_SINGLE_CALL
    if not field or max(field) < min(single) or max(single) < min(field):
        return DIFFERS
    return AGREES if any(field) else BOTH_ZERO


def compare_fields(session: Session) -> None:
    """Compares the readings of the first GPU that answers.

    The step makes no context and few calls, so it may read a GPU that is in use.
    """
    answering = [gpu["gpu"] for gpu in vacancy.read_status(session)["gpus"] if gpu["telemetry"]]
    if not answering:
        raise Skipped("NVML gives no readings for any GPU")
    reader = HelperProcess(session, "the reader", [sys.executable, "-m", "tools.realcard.field_reader"])
    readings = session.notes["readings"] = {}
    keys: dict[str, list[str]] = defaultdict(list)
    for key in reader.ask("open", answering[0]):
        values = reader.ask("compare", key, _TIMES, 0 if session.quick else _PAUSE)
        readings[key] = {"finding": finding(**values), **values}
        keys[readings[key]["finding"]].append(key)
    reader.exit()
    session.lines += [f"{len(found)} of {len(readings)} readings: the field {what}" for what, found in keys.items()]
    for key in keys[DIFFERS]:
        session.lines.append(f"{key}: the field gives {readings[key]['field']}, and the call {readings[key]['single']}")
    if keys[DIFFERS]:
        raise Failed(f"a field differs from its single call: {', '.join(keys[DIFFERS])}")
    if not (keys[AGREES] or keys[BOTH_ZERO]):
        raise Skipped("this GPU has no reading that is available both as a field and by a single call")
