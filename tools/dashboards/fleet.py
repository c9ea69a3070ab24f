"""The fleet dashboard. No panel draws a line for each node, and lists of nodes are bounded."""

from grafana_foundation_sdk.models import units
from grafana_foundation_sdk.models.dashboard import Dashboard

from gpu_health.model.verdicts import STATES
from tools.dashboards import board, slurm, tables
from tools.dashboards.board import Panel, Row
from tools.dashboards.panels import Line, chart, figure, fixed_colour, state_counts, tally
from tools.dashboards.promql import JOB, copied, exporters_down, firing, mig_mode, ranked_problems, recent_xids, seen
from tools.dashboards.states import COLOURS, EFFECTS, MIG_MODES, PROBLEMS, ranks
from tools.dashboards.tables import VALUE, Column, table

MAX_PROBLEMS = 500
MAX_ROWS = 50
MAX_NAMESPACES = 15
LOST_STEP = 15  # seconds
NO_RULES = "No data. Is fleet.rules.yml loaded?"


def dashboard() -> Dashboard:
    frame = board.frame("GPU health: fleet", board.FLEET_UID, "Which GPUs can't be used, why, and what to do.")
    frame.with_variable(board.runbook_base(JOB))
    rows = [
        Row("Now", [*_counts(), _problems(), _alerts()]),
        Row("Slurm", slurm.panels(MAX_PROBLEMS), collapsed=True),
        Row("Over time", [*_history(), _hours_lost(), _reasons()]),
        Row("Use", _use()),
        Row("Xids", _xids()),
        Row("Probes", _probes()),
        Row("Modes and versions", _inventory()),
    ]
    return board.assemble(frame.link(board.link("Node", board.NODE_UID)), rows)


def _counts() -> list[Panel]:
    down = figure(
        "Exporters down",
        "Nodes whose exporter can't be scraped. Their GPUs are in none of the other counts.",
        f"count({exporters_down(JOB)}) or 0 * count(gpu_exporter_build_info{{{JOB}}})",
        width=4,
        colour=COLOURS["unknown"],
    )
    return [*state_counts(JOB, width=4), down]


def _problems() -> Panel:
    return table(
        "What is wrong where",
        "Conditions that make a GPU or a node unavailable, unknown or degraded, symptoms, and exporters that are "
        f"down. The worst {MAX_PROBLEMS} are shown. Click a reason for its runbook. The node's status page has the "
        "exact command.",
        copied(f"topk({MAX_PROBLEMS}, {ranked_problems(JOB, JOB, PROBLEMS)})", "reason", "remedy"),
        tables.NODE._replace(width=380),
        tables.GPU,
        tables.ADDRESS,
        tables.EFFECT,
        tables.REASON,
        tables.ACTION,
        tables.REMEDY,
        empty="No problem is reported",
        width=24,
        height=16,
        order=[tables.NODE, tables.GPU, tables.ADDRESS, tables.EFFECT],
    )


def _alerts() -> Panel:
    return table(
        "Firing alerts",
        f"The {MAX_PROBLEMS} most severe alerts, including silenced ones. This panel needs the alert rules.",
        f"topk({MAX_PROBLEMS}, {firing(JOB)})",
        tables.URGENCY,
        tables.NODE,
        tables.GPU,
        tables.ALERT,
        tables.REASON,
        empty="No alert is firing",
        width=24,
        order=[tables.URGENCY, tables.NODE, tables.GPU],
    )


def _reasons() -> Panel:
    return table(
        "Conditions by reason",
        "How many GPUs or nodes have each condition now, including busy GPUs and notices.",
        f'count by (reason, effect, action) ({{__name__=~"gpu_condition|gpu_node_condition", {JOB}}})',
        tables.REASON._replace(width=None),
        Column("effect", "Effect", looks={look.text: look for look in ranks(EFFECTS).values()}),
        tables.ACTION,
        Column(VALUE, "Count", unit=units.LocaleFormat),
        empty="No condition is reported",
        width=16,
    )


def _hours_lost() -> Panel:
    # Sampled at a step of its own, so that the sum is the same whatever the rules' interval.
    samples = f"sum by (reason) (job:gpu_unavailable:count{{{JOB}}})[${{__range}}:{LOST_STEP}s]"
    return table(
        "GPU-hours lost",
        "How long GPUs were unavailable in the time range. Each GPU counts once, under its node's reason or else "
        "under its own most urgent reason. This panel needs the alert rules.",
        f"sum_over_time({samples}) * {LOST_STEP} / 3600",
        tables.REASON._replace(width=None),
        Column(VALUE, "GPU-hours", 130, decimals=2),
        empty="None",
        width=8,
    )


def _use() -> list[Panel]:
    return [
        chart(
            "Utilisation",
            "The share of the time in which a kernel ran, as the mean of each job's nodes. GPUs in MIG mode "
            "report none.",
            units.PercentUnit,
            Line(f"job:gpu_node_utilization_ratio:avg{{{JOB}}}", "{{job}}"),
            width=8,
        ).no_value(NO_RULES),
        chart(
            "Power",
            "What all GPU boards of each job draw together.",
            units.Watt,
            Line(f"job:gpu_power_watts:sum{{{JOB}}}", "{{job}}"),
            width=8,
        ).no_value(NO_RULES),
        tally(
            "GPUs by namespace",
            f"GPUs that each namespace's pods were given or run on, for the top {MAX_NAMESPACES} namespaces. "
            "A shared GPU counts for each namespace. This panel needs the kubelet's pod-resources API.",
            Line(
                f"topk({MAX_NAMESPACES}, sum by (pod_namespace) (job:gpu_namespace_gpus:sum{{{JOB}}}))",
                "{{pod_namespace}}",
            ),
            width=8,
        ).no_value("No pod's namespace is known"),
    ]


def _history() -> list[Panel]:
    def states(title: str, description: str, names: tuple[str, ...], empty: str) -> Panel:
        recorded = f'job:gpu_state:sum{{{JOB}, state=~"{"|".join(names)}"}}'
        panel = tally(title, description, Line(f"sum by (state) ({recorded})", "{{state}}"), width=8)
        for name in names:
            panel.override_by_name(name, [fixed_colour(COLOURS[name])])
        return panel.no_value(empty)

    conditions = " or ".join(
        seen(f'{metric}{{{JOB}, effect=~"{"|".join(PROBLEMS)}"}}') for metric in ("gpu_condition", "gpu_node_condition")
    )
    return [
        states("GPUs by state", "All GPUs. The total falls when exporters stop answering.", STATES, NO_RULES),
        states(
            "GPUs with a problem", "Ready and busy GPUs are left out, so that one bad GPU is visible.", PROBLEMS, "None"
        ),
        tally(
            "Problems by reason",
            "Conditions that made a GPU or node unavailable, unknown or degraded at any time in each step.",
            Line(f"count by (reason) ({conditions})", "{{reason}}"),
            width=8,
        ).no_value("No problem was reported"),
    ]


def _xids() -> list[Panel]:
    recent = recent_xids(JOB)
    return [
        table(
            "Top Xids",
            "How many GPUs logged each Xid in the time range. GPUs are counted, not errors, so that one "
            "card with many errors doesn't hide a fault that many cards have.",
            copied(f"topk({MAX_ROWS}, count by (xid, xid_severity) ({recent}))", "xid", "meaning"),
            tables.XID,
            tables.SEVERITY,
            tables.MEANING,
            Column(VALUE, "GPUs", 90, units.LocaleFormat),
            empty="No Xid in this time range",
            width=10,
        ),
        table(
            "Latest Xids",
            f"The {MAX_ROWS} most recent Xids in the time range, one row for each GPU and Xid.",
            f"topk({MAX_ROWS}, {recent}) * 1000",
            tables.WHEN,
            tables.NODE,
            tables.GPU,
            tables.XID,
            tables.SEVERITY,
            empty="No Xid in this time range",
            width=14,
        ),
    ]


def _probes() -> list[Panel]:
    return [
        tally(
            "Failing probes",
            "GPUs and MIG instances whose last CUDA probe failed, by phase and error.",
            Line(f"count by (phase, error) {seen(f'gpu_probe_error_info{{{JOB}}}')}", "{{phase}}: {{error}}"),
            width=10,
        ).no_value("No failure was reported"),
        table(
            "Most failed probes",
            f"The {MAX_ROWS} highest counts since each exporter started. A GPU that fails now and then, "
            "and passes the retry, shows only here.",
            f"topk({MAX_ROWS}, gpu_probe_failures_total{{{JOB}}} > 0)",
            tables.NODE,
            tables.GPU,
            Column("phase", "Phase", 100),
            Column(VALUE, "Failures", 110, units.LocaleFormat),
            empty="No failure is reported",
            width=14,
        ),
    ]


def _inventory() -> list[Panel]:
    def census(title: str, description: str, expression: str, *columns: Column, of: str = "GPUs") -> Panel:
        count = Column(VALUE, of, 110, units.LocaleFormat)
        return table(title, description, expression, *columns, count, empty="None", width=8, height=6)

    return [
        census(
            "Compute modes",
            "exclusive_process refuses a second process. prohibited refuses every process.",
            f"sum by (mode) (gpu_compute_mode{{{JOB}}})",
            Column("mode", "Mode"),
        ),
        census(
            "MIG modes",
            "GPUs that support MIG, by their mode and any change that awaits a reset.",
            f'count_values("mig", {mig_mode(JOB)})',
            Column("mig", "MIG", looks={str(value): look for value, look in MIG_MODES.items()}),
        ),
        census(
            "MIG profiles",
            "MIG compute instances of each size.",
            f"count by (profile) (gpu_mig_info{{{JOB}}})",
            Column("profile", "Profile"),
            of="Instances",
        ),
        census(
            "Driver versions",
            "Nodes on each driver, with the newest CUDA version that it supports.",
            f"count by (driver_version, cuda_version) (gpu_driver_info{{{JOB}}})",
            Column("driver_version", "Driver"),
            Column("cuda_version", "CUDA"),
            of="Nodes",
        ),
        census(
            "GPU models",
            "GPUs of each model and VBIOS. Both are empty for a GPU that the driver never listed.",
            f"count by (name, vbios) (gpu_info{{{JOB}}})",
            Column("name", "Model", wrap=True),
            Column("vbios", "VBIOS", 140),
        ),
        census(
            "Sources that don't work",
            "Nodes where the exporter can't use a source, such as the kernel log, and so may miss faults.",
            f"count by (source) (gpu_exporter_source_up{{{JOB}}} == 0)",
            Column("source", "Source"),
            of="Nodes",
        ),
    ]
