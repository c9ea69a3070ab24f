"""The node dashboard: verdicts first, then their evidence. Telemetry is in telemetry.py."""

from grafana_foundation_sdk.models import units
from grafana_foundation_sdk.models.common import BigValueTextMode
from grafana_foundation_sdk.models.dashboard import AnnotationQuery, Dashboard

from gpu_health.model.verdicts import STATES
from tools.dashboards import board, tables, telemetry
from tools.dashboards.board import Panel, Row
from tools.dashboards.panels import Line, chart, figure, state_counts, tally, timeline
from tools.dashboards.promql import (
    GPUS,
    JOB,
    NODE,
    copied,
    firing,
    mig_mode,
    ranked,
    ranked_problems,
    recent_xids,
    seen,
)
from tools.dashboards.states import COLOURS, COMPUTE_MODES, EFFECTS, MIG_MODES, PROBLEMS, RANKS, Look, ranks, value_map
from tools.dashboards.tables import VALUE, Column, table

# A GPU that the driver never listed has an address and no index.
NAME = "GPU {{gpu}} {{pci_bus_id}}"
INSTANCE = Column("mig_uuid", "MIG instance", wrap=True)
JOB_ID = Column("slurm_job", "Slurm job")
POD = (Column("pod_namespace", "Namespace", wrap=True), Column("pod_name", "Pod", wrap=True))
POD_UID = Column("pod_uid", "Pod UID", wrap=True)
VERDICTS = {
    "unavailable": "GPUs can't be used",
    "unknown": "State unknown",
    "degraded": "Degraded",
    "symptom": "Needs a look",
    "busy": "Healthy, GPUs busy",
    "ready": "All GPUs ready",
}


class ValueAsTime(AnnotationQuery):
    """A mark on the charts at the time given by each sample's value. The SDK lacks these Prometheus options."""

    def to_json(self) -> dict[str, object]:
        return super().to_json() | {"useValueForTime": True, "titleFormat": "Xid {{xid}}", "textFormat": NAME}


def dashboard() -> Dashboard:
    frame = (
        board.frame("GPU health: node", board.NODE_UID, "One node's GPUs: states, causes, owners and telemetry.")
        .with_variable(board.picker("instance", "Node", f"gpu_exporter_build_info{{{JOB}}}"))
        .with_variable(board.multi_picker("gpu", "GPU", f"gpu_info{{{NODE}}}"))
        .with_variable(board.runbook_base(NODE))
        .link(board.link("Fleet", board.FLEET_UID))
    )
    rows = [
        Row("Now", [*_verdict(), _conditions(), _alerts(), _gpus(), *_driver()]),
        Row("Over time", _history()),
        Row("Owners", _owners()),
        Row("Xids and kernel log", _kernel()),
        Row("Probes", _probes()),
        Row("Qualify", _qualify(), collapsed=True),
        Row("Modes and MIG", _modes()),
        *telemetry.rows(),
        Row("The exporter", _exporter(), collapsed=True),
    ]
    built = board.assemble(frame, rows)
    built.annotations.list_val = [
        ValueAsTime(
            name="Xids",
            datasource=board.DATASOURCE,
            icon_color="yellow",
            expr=f"{seen(f'gpu_xid_last_timestamp_seconds{{{GPUS}}}')} * 1000",
        )
    ]
    return built


def _verdict() -> list[Panel]:
    alerts = f'ALERTS{{{NODE}, alertstate="firing", alertname=~"Gpu.*", severity=~"critical|warning"}}'
    # Each state's rank is multiplied by its count, so the counts are first made 1 or absent.
    gpus = ranked("gpu_node_gpus", NODE, "state", STATES, lambda series: f"sgn({series} > 0)")
    worst = f"max({gpus} or {ranked_problems(NODE, NODE, PROBLEMS)} or {alerts} * {RANKS['symptom']})"
    looks = {RANKS[name]: Look(text, COLOURS[name]) for name, text in VERDICTS.items()}
    return [
        figure("Verdict", "The worst state, problem or alert of the whole node.", worst, width=6)
        .mappings([value_map(looks)])
        .no_value("No GPU is reported"),
        *state_counts(NODE, width=3),
        figure(
            "Alerts",
            "This node's firing critical and warning alerts.",
            f"count({alerts}) or 0 * count(up{{{NODE}}})",
            width=3,
            colour=COLOURS["unavailable"],
        ),
    ]


def _driver() -> list[Panel]:
    def answers(title: str, description: str, metric: str) -> Panel:
        # "Yes" is not green: a driver that answers does not show that the GPUs work.
        looks = {0: Look("no", COLOURS["unavailable"]), 1: Look("yes", "text")}
        return figure(title, description, f"min({metric}{{{NODE}}})", width=4, height=3).mappings([value_map(looks)])

    return [
        answers("Exporter answers", "Whether the last scrape worked. If not, most tables are empty.", "up"),
        answers("Driver answers", "Whether NVML answers. Not known while starting or paused.", "gpu_driver_up"),
        figure(
            "GPUs seen by",
            "Whole GPUs on the PCI bus, in NVML and in CUDA. On a healthy host the three agree.",
            f"max by (seen_by) (gpu_devices{{{NODE}}})",
            width=8,
            height=3,
            legend="{{seen_by}}",
        ),
        figure(
            "Driver",
            "The driver's version, and the newest CUDA version that it supports.",
            f"gpu_driver_info{{{NODE}}}",
            width=8,
            height=3,
            legend="{{driver_version}}, CUDA {{cuda_version}}",
        ).text_mode(BigValueTextMode.NAME),
    ]


def _conditions() -> Panel:
    return table(
        "Conditions and symptoms",
        "Current problems of the GPUs and the node, worst first. Click a reason for its runbook. The "
        "node's status page has the exact command.",
        copied(ranked_problems(NODE, GPUS, EFFECTS), "reason", "remedy"),
        tables.EFFECT,
        tables.GPU,
        tables.ADDRESS,
        tables.REASON,
        tables.ACTION,
        tables.REMEDY,
        empty="No condition or symptom is reported",
        width=24,
        height=11,
        order=[tables.EFFECT, tables.GPU, tables.ADDRESS],
    )


def _alerts() -> Panel:
    return table(
        "Firing alerts",
        "This node's alerts, including silenced ones. This panel needs the alert rules.",
        firing(f'{NODE}, gpu=~"$gpu|"'),
        tables.URGENCY,
        tables.GPU,
        tables.ADDRESS,
        tables.ALERT,
        tables.REASON._replace(width=None),
        empty="No alert is firing",
        width=24,
        height=7,
        order=[tables.URGENCY, tables.GPU],
    )


def _gpus() -> Panel:
    state = f"max without (state) ({ranked('gpu_state', GPUS, 'state', STATES)})"
    return table(
        "GPUs",
        "Each GPU's state, and its details for a repair ticket. A lost GPU keeps its row.",
        f"{state} * ignoring (name, serial, vbios, minor) group_right () gpu_info{{{GPUS}}}",
        tables.ADDRESS,
        tables.GPU,
        Column(VALUE, "State", 120, looks=ranks(STATES)),
        Column("name", "Model"),
        Column("uuid", "UUID", 360),
        Column("serial", "Serial"),
        Column("vbios", "VBIOS"),
        empty="No GPU is reported",
        width=24,
        height=10,
        order=[tables.ADDRESS],
    )


def _history() -> list[Panel]:
    states = ranked("gpu_state", GPUS, "state", STATES, seen)
    of_node = ranked("gpu_node_condition", NODE, "effect", EFFECTS, seen)
    of_gpus = ranked("gpu_condition", GPUS, "effect", EFFECTS, seen)
    return [
        timeline(
            "State",
            "Each GPU's worst state in each step. A gap means that the exporter wasn't scraped.",
            ranks(STATES),
            Line(f"max by (gpu, pci_bus_id) ({states})", NAME),
            width=24,
        ),
        timeline(
            "Condition history",
            "When each condition was present, coloured by effect.",
            ranks(EFFECTS),
            Line(f"max by (reason) ({of_node})", "Node: {{reason}}"),
            Line(f"max by (gpu, pci_bus_id, reason) ({of_gpus})", NAME + ": {{reason}}"),
            width=24,
        ).no_value("No condition was reported"),
    ]


def _owners() -> list[Panel]:
    return [
        table(
            "Who holds the GPUs",
            "Compute processes by owner. User and process names need --owners.names, and pod names the "
            "kubelet's pod-resources API.",
            f"gpu_owner_processes{{{GPUS}}}",
            tables.GPU,
            INSTANCE,
            JOB_ID,
            *POD,
            POD_UID,
            Column("user", "User"),
            Column("process", "Process"),
            Column(VALUE, "Processes", 120),
            empty="No process is seen",
            width=24,
            order=[tables.GPU],
        ),
        chart(
            "Memory by owner",
            "GPU memory that each job, pod or user holds.",
            units.BytesIEC,
            Line(
                f"sum by (gpu, slurm_job, pod_name, pod_uid, user) (gpu_owner_memory_bytes{{{GPUS}}})",
                "GPU {{gpu}} {{slurm_job}} {{user}} {{pod_name}} {{pod_uid}}",
            ),
        ).no_value("No process was seen"),
        table(
            "Allocations",
            "Jobs and pods that were given a GPU, even if they have not opened it. This needs the kubelet's "
            "pod-resources API or a job-mapping folder.",
            f"gpu_allocation_info{{{GPUS}}}",
            tables.GPU,
            INSTANCE,
            JOB_ID,
            *POD,
            empty="No allocation is reported",
            order=[tables.GPU],
        ),
    ]


def _kernel() -> list[Panel]:
    return [
        table(
            "Xids",
            "When each GPU last logged each Xid in the time range. The charts mark them too.",
            copied(f"({recent_xids(GPUS)}) * 1000", "xid", "meaning"),
            tables.WHEN,
            tables.GPU,
            tables.XID,
            tables.SEVERITY,
            tables.MEANING,
            empty="No Xid in this time range",
            width=24,
        ),
        table(
            "Jobs and pods hit",
            "When each Xid last hit each job or pod, in this boot.",
            f"gpu_xid_owner_last_timestamp_seconds{{{GPUS}}} * 1000",
            tables.WHEN,
            tables.GPU,
            tables.XID,
            JOB_ID,
            *POD,
            POD_UID,
            empty="No job or pod is known to be hit",
            width=24,
            height=5,
        ),
        tally(
            "Xids in this boot",
            "The running count of each Xid on each GPU. A reboot resets it.",
            Line(f"gpu_xid_errors_total{{{GPUS}}}", "GPU {{gpu}}: Xid {{xid}}"),
        ).no_value("No Xid was reported"),
        tally(
            "Other kernel records in this boot",
            "The running count of records that are not Xids: lockups, NVSwitch errors, NCCL crashes, NIC trouble.",
            Line(f"gpu_kernel_events_total{{{NODE}}}", "{{event}}"),
            Line(f"gpu_interconnect_events_total{{{NODE}}}", "{{event}}"),
        ),
    ]


def _probes() -> list[Panel]:
    passed = f"gpu_probe_success{{{GPUS}}}"
    return [
        timeline(
            "Last probe",
            "Whether the last CUDA probe that tried a context passed. A GPU in use keeps its old result.",
            {0: Look("passed", COLOURS["ready"]), 1: Look("failed", COLOURS["unavailable"])},
            Line(f"1 - (min_over_time({passed}[$__interval]) or {passed})", "GPU {{gpu}} {{mig_uuid}}"),
        ).no_value("No probe has run"),
        table(
            "Probe errors",
            "The phase and CUDA error of each probe whose last run failed.",
            f"gpu_probe_error_info{{{GPUS}}}",
            tables.GPU,
            INSTANCE,
            Column("phase", "Phase", 100),
            Column("error", "Error", 300),
            empty="No failure is reported",
            order=[tables.GPU],
        ),
        chart(
            "Probe phases",
            "How long each phase of the last probe took, on the slowest of the chosen GPUs.",
            units.Seconds,
            Line(f"max by (phase) (gpu_probe_duration_seconds{{{GPUS}}})", "{{phase}}"),
            width=8,
        ),
        tally(
            "Failed probes",
            "The running count since the exporter started, by the phase that failed.",
            Line(f"sum by (phase) (gpu_probe_failures_total{{{GPUS}}})", "{{phase}}"),
            width=8,
        ),
        tally(
            "Skipped probes",
            "The running count of probes that made no context, mostly to avoid disturbing a job.",
            Line(f"sum by (reason) (gpu_probe_skipped_total{{{GPUS}}})", "{{reason}}"),
            width=8,
        ),
    ]


def _qualify() -> list[Panel]:
    return [
        table(
            "Last qualify",
            "When gpu-health-exporter qualify last tested each card or MIG instance, and the outcome.",
            f"gpu_qualify_last_timestamp_seconds{{{GPUS}}} * 1000",
            tables.WHEN,
            tables.GPU,
            INSTANCE,
            Column("outcome", "Outcome", 120),
            empty="No result is reported",
            width=24,
        ),
        chart(
            "Memory bandwidth in qualify",
            "Each card's speed in its last run. A drop between runs means that the card has slowed.",
            units.BytesPerSecondSI,
            Line(f"gpu_qualify_memory_bytes_per_second{{{GPUS}}}", NAME),
        ).no_value("No result is reported"),
        chart(
            "Compute in qualify",
            "Each card's speed in its last run. It depends on the power limit.",
            units.FlopsPerSecond,
            Line(f"gpu_qualify_flops{{{GPUS}}}", NAME + ": {{unit}}"),
        ).no_value("No result is reported"),
    ]


def _modes() -> list[Panel]:
    modes = " or ".join(
        f'gpu_compute_mode{{{GPUS}, mode="{look.text}"}} * {value}' for value, look in COMPUTE_MODES.items()
    )
    conditions = ranked("gpu_mig_condition", GPUS, "effect", EFFECTS, seen)
    details = "profile, gpu_instance, compute_instance"
    usable = {-1: Look("unknown", COLOURS["unknown"]), 0: Look("no", "text"), 1: Look("yes", COLOURS["ready"])}
    # An instance that can't be judged has no gpu_mig_available, and still gets its row.
    available = f"gpu_mig_available{{{GPUS}}} or ignoring ({details}) (0 * gpu_mig_info{{{GPUS}}} - 1)"
    return [
        timeline(
            "Compute mode",
            "exclusive_process refuses a second process. prohibited refuses every process.",
            COMPUTE_MODES,
            Line(f"max by (gpu) ({modes})", "GPU {{gpu}}"),
        ),
        timeline(
            "MIG mode",
            "MIG's mode on each GPU that supports it, and any change that awaits a reset.",
            MIG_MODES,
            Line(f"max by (gpu) ({mig_mode(GPUS)})", "GPU {{gpu}}"),
        ).no_value("No GPU reports a MIG mode"),
        table(
            "MIG instances",
            "Each compute instance, and whether a new process can use it.",
            f"gpu_mig_info{{{GPUS}}} * ignoring ({details}) group_left () ({available})",
            tables.GPU,
            Column("profile", "Profile"),
            Column("gpu_instance", "GI", 70),
            Column("compute_instance", "CI", 70),
            Column(VALUE, "Usable", looks=usable),
            INSTANCE._replace(width=360),
            empty="No MIG instance",
            order=[tables.GPU],
        ),
        timeline(
            "MIG instance conditions",
            "When each condition of an instance was present, coloured by effect.",
            ranks(EFFECTS),
            Line(
                f"max by (gpu, mig_uuid, reason) ({conditions})",
                "GPU {{gpu}} {{mig_uuid}}: {{reason}}",
            ),
        ).no_value("No condition was reported"),
    ]


def _exporter() -> list[Panel]:
    polled = f"gpu_last_poll_timestamp_seconds{{{GPUS}}}"
    return [
        timeline(
            "Sources",
            "Whether each of the exporter's sources works. A broken source can hide faults.",
            {0: Look("broken", COLOURS["unknown"]), 1: Look("works", COLOURS["ready"])},
            Line(f"min by (source) (gpu_exporter_source_up{{{NODE}}})", "{{source}}"),
        ),
        chart(
            "Age of the last poll",
            "How long before each scrape NVML last answered for the GPU. It climbs while the driver hangs.",
            units.Seconds,
            Line(f"timestamp({polled}) - {polled}", "GPU {{gpu}}"),
        ),
        chart(
            "CPU",
            "CPU time of the serving process, without its children, as a share of one core.",
            units.PercentUnit,
            Line(f"rate(process_cpu_seconds_total{{{NODE}}}[$__rate_interval])", "CPU"),
        ).axis_soft_max(0.05),
        chart(
            "Resident memory",
            "Memory of the serving process, without its children.",
            units.BytesIEC,
            Line(f"process_resident_memory_bytes{{{NODE}}}", "resident"),
        ),
        chart(
            "Lost messages",
            "The running count of messages the exporter dropped. It should be 0.",
            units.Short,
            Line(f"gpu_exporter_kmsg_lost_records_total{{{NODE}}}", "kernel records"),
            Line(f"gpu_exporter_malformed_messages_total{{{NODE}}}", "its children's messages"),
            Line(f"gpu_exporter_dropped_log_lines_total{{{NODE}}}", "its own log lines"),
        )
        .decimals(0)
        .axis_soft_max(1),
    ]
