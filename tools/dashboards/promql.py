"""PromQL that several panels share. A `where` is a list of label matchers."""

from collections.abc import Callable, Iterable

from tools.dashboards import alerts
from tools.dashboards.states import PROBLEMS, RANKS, SEVERITIES

JOB = 'job=~"$job"'
NODE = f'{JOB}, instance="$instance"'
GPUS = f'{NODE}, gpu=~"$gpu"'


def seen(series: str) -> str:
    """Returns the highest value in each step, so that a short fault shows in a long time range.

    The `or` covers steps that are shorter than the scrape interval.
    """
    return f"(max_over_time({series}[$__interval]) or {series})"


def ranked(metric: str, where: str, label: str, names: Iterable[str], wrap: Callable[[str], str] = str) -> str:
    """Returns the series whose label is one of those states or effects, each multiplied by its rank."""
    selectors = {name: f'{metric}{{{where}, {label}="{name}"}}' for name in names}
    return " or ".join(f"{wrap(selector)} * {RANKS[name]}" for name, selector in selectors.items())


def labelled(expression: str, label: str, value: str) -> str:
    return f'label_replace({expression}, "{label}", "{value}", "", "")'


def exporters_down(where: str) -> str:
    """Returns the GPU exporters that are down.

    A job may scrape other programs too. A target is a GPU exporter if it served its build info lately, or if the alert
    rules say so.
    """
    ours = f"last_over_time(gpu_exporter_build_info{{{where}}}[1h]) or gpu_node:up{{{where}}}"
    return f"up{{{where}}} == 0 and on (job, instance) ({ours} or gpu_node:never_up{{{where}}})"


def ranked_problems(where_node: str, where_gpu: str, effects: tuple[str, ...]) -> str:
    """Returns conditions with those effects, symptoms, and exporters that are down. A node's rows have gpu="all".

    The conditions come from the exporter, so they show without the alert rules. The rules add the last
    known ones of an exporter that is down.
    """
    remarks = "|".join(alerts.REMARKS)
    held = [effect for effect in effects if effect in PROBLEMS]
    of_nodes = [
        ranked("gpu_node_condition", where_node, "effect", effects),
        ranked("gpu:condition:kept", f'{where_node}, scope="node"', "effect", held),
        labelled(f"({exporters_down(where_node)}) + {RANKS['unknown']}", "reason", "exporter_down"),
    ]
    of_gpus = [
        ranked("gpu_condition", where_gpu, "effect", effects),
        ranked("gpu:condition:kept", f'{where_gpu}, scope="gpu"', "effect", held),
        # Every GPU of a paused node has no verdict, so that symptom counts only where nothing explains it.
        f'0 * gpu:symptom{{{where_gpu}, reason!~"no_verdict|{remarks}"}} + {RANKS["symptom"]}',
        f'0 * gpu:problem:worst{{{where_gpu}, reason="no_verdict"}} + {RANKS["unknown"]}',
    ]
    if "notice" in effects:
        of_gpus.append(f'0 * gpu:symptom{{{where_gpu}, reason=~"{remarks}"}} + {RANKS["notice"]}')
    return f"max without (scope, effect) ({' or '.join(of_gpus)} or {labelled(' or '.join(of_nodes), 'gpu', 'all')})"


def firing(where: str) -> str:
    """Returns the firing GPU alerts. The value is a key of SEVERITIES, and the reason is the runbook's name."""
    expression = " or ".join(
        f'ALERTS{{{where}, alertstate="firing", alertname=~"Gpu.*", severity="{look.text}"}} * {rank}'
        for rank, look in SEVERITIES.items()
    )
    for runbook, names in alerts.by_runbook().items():
        expression = f'label_replace({expression}, "reason", "{runbook}", "alertname", "{"|".join(names)}")'
    return expression


def copied(expression: str, source: str, target: str) -> str:
    """Repeats a label, so that a second column can look its value up in a catalogue."""
    return f'label_replace({expression}, "{target}", "$1", "{source}", "(.*)")'


def mig_mode(where: str) -> str:
    """Returns a key of MIG_MODES for each GPU."""
    return f"gpu_mig_enabled{{{where}}} + 2 * gpu_mig_pending_enabled{{{where}}}"


def recent_xids(where: str) -> str:
    """Returns when each GPU last logged each Xid, if that is within the time range, with the Xid's severity.

    increase() would miss the first error of a kind, which creates its series. Looking back over the
    range keeps the errors from before a reboot.
    """
    last = f"max_over_time(gpu_xid_last_timestamp_seconds{{{where}}}[$__range]) > time() - $__range_s"
    severities = f"count_over_time(gpu_xid_errors_total{{{where}}}[$__range])"
    return f"0 * {severities} + ignoring (xid_severity) group_left () ({last})"
