"""Parses a query of the history, from a command's flags or from a URL."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import NamedTuple
from urllib.parse import parse_qsl, urlencode

from gpu_health.common.text import iso_time, parse_time, printable
from gpu_health.config.values import parse_duration
from gpu_health.model.selection import parse_names

USUAL_LIMIT = 1000  # the default limit, and also the most events in one HTTP answer
_LARGEST_LIMIT, _MAX_GPUS = 1_000_000, 256


class Query(NamedTuple):
    """Selects events from the history. An empty field selects everything."""

    job: str = ""
    pod: str = ""  # the pod's uid, its name, or namespace/name
    gpus: tuple[str, ...] = ()
    since: float = 0
    limit: int = USUAL_LIMIT  # the most events to return; the newest are kept
    until: float = 0
    sluid: str = ""  # the job's other name, which its processes have since Slurm 26.05

    @property
    def subject(self) -> str:
        """Names the job or pod that the query is about. It is empty if the query is about the node or its cards."""
        return f"job {self.job}" if self.job else f"pod {self.pod}" if self.pod else ""

    def as_url(self) -> str:
        given = {
            "job": self.job,
            "pod": self.pod,
            "gpus": ",".join(self.gpus),
            "since": iso_time(self.since, "milliseconds") if self.since else "",
            "limit": min(self.limit, USUAL_LIMIT),
            "until": iso_time(self.until, "milliseconds") if self.until else "",
            "sluid": self.sluid,
        }
        return urlencode({name: value for name, value in given.items() if value})


def parse_owner(text: str) -> str:
    """Parses the id or name of a job or pod.

    Empty text is an error, so that an unset variable in a script does not select every job.
    """
    if not re.fullmatch(r"[^\s,]{1,320}", text.strip()) or not text.strip().isprintable():
        raise ValueError("expected one id or name")
    return text.strip()


def parse_job(text: str) -> str:
    """Parses a job id. A step id as sacct prints it, such as 4711.batch, means the step's job."""
    job = parse_owner(text)
    return step[1] if (step := re.fullmatch(r"([0-9]+)\.\w+", job)) else job


def parse_since(text: str, unix_now: float) -> float:
    """Returns the Unix time for a date and time, or for a duration before now. A time without a zone is local."""
    try:
        if re.match(r"\s*\d{4}-", text):
            return max(0, parse_time(text.strip().upper()))
        return max(0, unix_now - parse_duration(text))
    except (ValueError, OverflowError, OSError):
        raise ValueError(
            "expected a duration of at most 365d, such as 12h, or a time such as 2026-01-05T03:00"
        ) from None


def parse_limit(text: str, most: int = _LARGEST_LIMIT) -> int:
    if not re.fullmatch(r"[0-9]{1,9}", text) or not 1 <= int(text) <= most:
        raise ValueError(f"expected a number from 1 to {most}")
    return int(text)


def _parse_gpus(text: str) -> tuple[str, ...]:
    if len(names := parse_names(text)) > _MAX_GPUS:
        raise ValueError(f"expected at most {_MAX_GPUS} GPUs")
    return tuple(names)


def from_url(text: str, unix_now: float) -> Query:
    """Parses the query string of a URL. Raises ValueError with a message for the client."""
    parsers: dict[str, Callable[[str], object]] = {
        "job": parse_job,
        "pod": parse_owner,
        "gpus": _parse_gpus,
        "since": lambda text: parse_since(text, unix_now),
        "limit": lambda text: parse_limit(text, USUAL_LIMIT),
        "until": lambda text: parse_since(text, unix_now),
        "sluid": parse_owner,
    }
    given: dict[str, object] = {}
    for name, value in parse_qsl(text, keep_blank_values=True):
        if name not in parsers or name in given:
            expected = f"expected only the parameters {', '.join(parsers)}, and each at most once"
            raise ValueError(f"{printable(name, 40)}: {expected}")
        try:
            given[name] = parsers[name](value)
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from None
    return Query(**given)  # type: ignore[arg-type]
