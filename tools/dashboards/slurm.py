"""The fleet dashboard's panels about the Slurm hooks: their drains, their repairs, and the nodes' returns."""

from grafana_foundation_sdk.models import units

from tools.dashboards import tables
from tools.dashboards.board import Panel
from tools.dashboards.panels import figure
from tools.dashboards.promql import JOB
from tools.dashboards.states import COLOURS, REPAIR_STAGES, RETURNS, Look
from tools.dashboards.tables import VALUE, Column, table

# A count is 0 only while some exporter reports. Without any exporter, the count is unknown.
_OR_ZERO = f"or 0 * count(gpu_exporter_build_info{{{JOB}}})"


def panels(most_rows: int) -> list[Panel]:
    return [*_counts(), _drained(most_rows), _over_the_limit(most_rows), _time_to_return()]


def _in_stages(stages: str) -> str:
    """Returns the nodes in these stages of a repair. The alert rules add the nodes that are down for their reboot."""
    labels = f"{{{JOB}, {stages}}}"
    return f"max by (job, instance, stage) (gpu_slurm_repair_stage{labels} or gpu_node:slurm:repair_stage{labels})"


def _counts() -> list[Panel]:
    under_repair, gave_up = _in_stages('stage!="gave_up"'), _in_stages('stage="gave_up"')
    return [
        figure(
            "Under repair",
            "Nodes that the Slurm hooks are repairing, or waiting to repair.",
            f"count(count by (job, instance) ({under_repair})) {_OR_ZERO}",
            width=6,
        ),
        figure(
            "Repairs that gave up",
            "Nodes that wait for an admin after their repair gave up.",
            f"count({gave_up}) {_OR_ZERO}",
            width=6,
            colour=COLOURS["unavailable"],
        ),
        figure(
            "Repaired",
            "How often a node came back after an automatic repair in the time range.",
            f'round(sum(increase(gpu_slurm_returns_total{{{JOB}, how="after_repair"}}[$__range]))) {_OR_ZERO}',
            width=6,
        ),
        figure(
            "In a dry run",
            "Nodes on which the Slurm hooks only log what they would do.",
            f"count(gpu_slurm_dry_run{{{JOB}}}) {_OR_ZERO}",
            width=6,
            colour=COLOURS["degraded"],
        ),
    ]


def _drained(most_rows: int) -> Panel:
    stages, drained = _in_stages('stage!=""'), f"gpu_slurm_drained_since_timestamp_seconds{{{JOB}}}"
    since = f"gpu_slurm_waiting_since_timestamp_seconds{{{JOB}}} or gpu_node:slurm:waiting_since{{{JOB}}}"
    waited = f"(time() - min by (job, instance) ({since}) or 0 * max by (job, instance) ({drained} or {stages}))"
    return table(
        "Drained by the Slurm hooks",
        f"The {most_rows} nodes that have waited longest for an admin, and where their repair stands. A node does not "
        "wait yet while it runs its last jobs, a repair or a test. Run sinfo -R to see the reasons.",
        f"topk({most_rows}, {stages} * on (job, instance) group_left () {waited} or on (job, instance) {waited})",
        tables.NODE,
        Column("stage", "Repair", 150, looks=REPAIR_STAGES),
        Column(VALUE, "Waiting for", 150, units.DurationSeconds, looks={0: Look("not waiting yet")}),
        empty="No node is drained by the hooks",
        width=11,
        height=8,
    )


def _over_the_limit(most_rows: int) -> Panel:
    return table(
        "Over the drain limit",
        f"Up to {most_rows} unfit nodes that the Slurm hooks leave in service, because drain-limit is reached.",
        f"topk({most_rows}, gpu_slurm_over_drain_limit{{{JOB}}})",
        tables.NODE,
        empty="No node is over the limit",
        width=6,
        height=8,
        order=[tables.NODE],
    )


def _time_to_return() -> Panel:
    def growth(metric: str) -> str:
        return f"sum by (how) (increase({metric}{{{JOB}}}[$__range]))"

    how = Column("how", "Returned", looks=RETURNS)
    return table(
        "Time from fault to return",
        "The mean time from a fault until the drained node was back in service, for the returns in the time range. It "
        "includes the wait for the node's last jobs.",
        f"{growth('gpu_slurm_outage_seconds_total')} / ({growth('gpu_slurm_returns_total')} > 0)",
        how,
        Column(VALUE, "Mean time", 150, units.DurationSeconds, decimals=1),
        empty="No node returned in this time range",
        width=7,
        height=8,
        order=[how],
    )
