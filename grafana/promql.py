"""PromQL that several panels share. A `where` is a list of label matchers."""

from collections.abc import Callable, Iterable

from grafana.states import RANKS

JOB = 'job=~"$job"'
NODE = f'{JOB}, instance="$instance"'
GPUS = f'{NODE}, gpu=~"$gpu"'


def seen(series: str) -> str:
    """The highest value in each step, so that a short fault still shows in a long time range.

    The `or` covers steps that are shorter than the scrape interval.
    """
    return f"(max_over_time({series}[$__interval]) or {series})"


def ranked(metric: str, where: str, label: str, names: Iterable[str], wrap: Callable[[str], str] = str) -> str:
    """Series whose label is one of those states or effects, each multiplied by its rank."""
    selectors = {name: f'{metric}{{{where}, {label}="{name}"}}' for name in names}
    return " or ".join(f"{wrap(selector)} * {RANKS[name]}" for name, selector in selectors.items())


def ranked_conditions(where_node: str, where_gpu: str, effects: tuple[str, ...]) -> str:
    """Conditions of GPUs and of whole nodes together; the latter have gpu="all"."""
    gpus = ranked("gpu_condition", where_gpu, "effect", effects)
    nodes = ranked("gpu_node_condition", where_node, "effect", effects)
    return f'{gpus} or label_replace({nodes}, "gpu", "all", "", "")'


def copied(expression: str, source: str, target: str) -> str:
    """Repeats a label, so that a second column can look its value up in a catalogue."""
    return f'label_replace({expression}, "{target}", "$1", "{source}", "(.*)")'


def mig_mode(where: str) -> str:
    """A key of MIG_MODES for each GPU."""
    return f"gpu_mig_enabled{{{where}}} + 2 * gpu_mig_pending_enabled{{{where}}}"


def recent_xids(where: str) -> str:
    """When each GPU last logged each Xid, if that is within the time range, with the Xid's severity.

    increase() would miss the first error of a kind, which creates its series. Looking back over the
    range keeps the errors from before a reboot.
    """
    last = f"max_over_time(gpu_xid_last_timestamp_seconds{{{where}}}[$__range]) > time() - $__range_s"
    severities = f"count_over_time(gpu_xid_errors_total{{{where}}}[$__range])"
    return f"0 * {severities} + ignoring (xid_severity) group_left () ({last})"
