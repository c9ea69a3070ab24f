"""Formats and parses small pieces of text for every package: sizes, times, lists and the owners of processes."""

from collections.abc import Iterable, Mapping
from datetime import datetime, timezone

PROGRAM = "gpu-health-exporter"
LONGEST_NAME = 256


def printable(value: object, longest: int = LONGEST_NAME) -> str:
    """Makes untrusted text safe for a terminal, a log or a label. Cuts it, and replaces unprintable characters."""
    text = str(value)[:longest]
    return text if text.isprintable() else "".join(char if char.isprintable() else "\ufffd" for char in text)


def size(count: float) -> str:
    return f"{count / 2**30:.1f} GiB" if count >= 2**30 else f"{count / 2**20:.0f} MiB"


def with_prefix(value: float, unit: str) -> str:
    """Formats a value with an SI prefix, such as 2.71 TB/s."""
    value = float(f"{value:.3g}")
    power = sum(value >= 1000**each for each in range(1, 6))
    return f"{value / 1000**power:.3g} {' kMGTP'[power].strip()}{unit}"


def duration(seconds: float) -> str:
    """Formats seconds in the syntax of the settings, such as 2h59m. The result is rounded to at most two units."""
    if 0 < seconds < 0.9995:
        return f"{1000 * seconds:.0f}ms"
    if seconds < 10:
        return f"{round(max(seconds, 0), 1):g}s"
    step = 3600 if seconds >= 86400 else 60 if seconds >= 3600 else 1
    rest, text = round(seconds / step) * step, ""
    for unit, length in (("d", 86400), ("h", 3600), ("m", 60), ("s", 1)):
        count, rest = divmod(rest, length)
        text += f"{count}{unit}" if count else ""
    return text


def iso_time(unix: float, precision: str = "seconds") -> str:
    moment = datetime.fromtimestamp(min(max(unix, 0), 2**35), timezone.utc)
    return moment.isoformat(timespec=precision).replace("+00:00", "Z")


def parse_time(text: str) -> float:
    """Reads an ISO 8601 time as seconds since 1970. A time with no zone is local. Raises ValueError."""
    return datetime.fromisoformat(text.replace("Z", "+00:00")).timestamp()  # Python 3.10 can't parse the Z.


def counted(count: float, noun: str) -> str:
    """Formats a count with its noun, such as "1 GPU" or "2 processes"."""
    return f"{count:.0f} {noun}{'' if count == 1 else 'es' if noun.endswith('s') else 's'}"


def listed(items: Iterable[object], most: int = 4) -> str:
    """Formats items as "a, b and c". Only the first `most` items are named, and the rest are counted."""
    texts = [str(item) for item in items]
    if len(texts) > most:
        texts[most:] = [f"{len(texts) - most} more"]
    return " and ".join(filter(None, [", ".join(texts[:-1]), *texts[-1:]]))


def describe_owner(owner: Mapping[str, object], pid: int | None = None) -> str:
    """Describes a process by its pid, name, user, job and pod. Any field of `owner` may be empty or missing."""
    name = owner.get("pod_name")
    pod = f"{owner.get('pod_namespace')}/{name}" if name else owner.get("pod_uid")
    particulars = {
        "": owner.get("process"),
        "user ": owner.get("user"),
        "Slurm job ": owner.get("slurm_job"),
        "pod ": pod,
    }
    known = ", ".join(f"{label}{value}" for label, value in particulars.items() if value)
    return known if pid is None else f"pid {pid} ({known})" if known else f"pid {pid}"


def describe_process(owner: Mapping[str, object], pid: int | None) -> str:
    """Describes a process that the driver lists.

    `pid` is None if the driver's pid can't be trusted, for example because it comes from another pid namespace.
    """
    return "a process that can't be identified from here" if pid is None else describe_owner(owner, pid)


def closest(word: str, known: Iterable[str]) -> str:
    """Returns the known word that is closest to `word`, or an empty string if none is close."""
    import difflib  # This is imported late, because only a mistake needs it.

    return next(iter(difflib.get_close_matches(word, list(known), n=1)), "")


def suggestion(word: str, known: Iterable[str]) -> str:
    """Returns "; did you mean X?" if a known word is close to `word`, and otherwise an empty string."""
    return f"; did you mean {close}?" if (close := closest(word, known)) else ""
