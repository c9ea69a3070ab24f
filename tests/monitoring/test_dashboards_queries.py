"""Every dashboard query, on real Prometheus 2 and 3, against the real exporter on simulated nodes."""

import contextlib
import json
import re
import string
import time

import pytest

from dashboards import DASHBOARDS, column, in_grafana, panel, panels, settings
from gpu_health.model import xids
from gpu_health.model.incidents import IncidentEvent, IncidentLog
from gpu_health.outputs.catalogue import FAMILIES
from gpu_health.sources.slurm_hooks import REPORT_FILE
from qualifying import record
from rig import JOB, Node, becomes
from servers import RULES, prometheus
from slurm_incidents import add_events
from tools.rules.alert_texts import WHAT_TO_DO

VERDICTS = [
    "busy exclusive_held exclusive_mode",
    "busy memory_full",
    "unavailable probe_failed",
    "unavailable gpu_lost",
    "degraded mig_change_pending",
    "ready",
    "ready",
]
REPAIRS = [
    IncidentEvent("returned_after_repair", 2, outage_seconds=600),
    IncidentEvent("returned_after_repair", 3, outage_seconds=1800),
    IncidentEvent("returned_by_itself", 4, outage_seconds=700),
    IncidentEvent("gave_up", 5),
]
IN_JOB_77 = "0::/system.slice/slurmstepd.scope/job_77/step_0/user/task_0"


def act_out(node):
    node.process(JOB, "python", IN_JOB_77)
    node.set(0, mode="exclusive_process", processes=[(JOB, 900, None)])
    node.set(1, mig=True, instances=1, processes=[(JOB, 10_200, 0)])
    node.fail(2, cuCtxCreate=46)
    node.log(node.xid_line(3, 79), node.xid_line(5, 13), node.xid_line(5, 13), node.xid_line(6, 13))
    node.read(6, fan_percent=40, retired_pages=0)
    node.set(4, mig_pending=True)
    node.read(6, celsius=120)
    record(node, 5, "passed", speeds={"memory": 2e12, "fp32": 5e13})
    (node.folder / "jobs").mkdir()
    (node.folder / "jobs/5").write_text("78\n")


def leave_slurm_report(node, **report):
    node.state.mkdir(exist_ok=True)
    (node.state / REPORT_FILE).write_text(json.dumps({"written_at": time.time(), **report}))


class Fleet:
    """Asks as Grafana would, with the sick node chosen."""

    def __init__(self, server, nodes):
        self.server, self.nodes = server, nodes

    def expand(self, expression, **chosen):
        variables = {"job": ".*", "instance": self.nodes["sick"], "gpu": ".*"}
        variables |= {"__interval": "1s", "__rate_interval": "1m", "__range": "3600s", "__range_s": "3600"}
        variables |= chosen
        return string.Template(expression).safe_substitute(variables)

    def ask(self, target, **chosen):
        expression = self.expand(target["expr"], **chosen)
        if target.get("instant"):
            return self.server.api("query", query=expression)["result"]
        now = time.time()
        return self.server.api("query_range", query=expression, start=now - 10, end=now, step=1)["result"]

    def shown(self, name, title, *labels, **chosen):
        """A panel's latest values, as its mappings name them, by those labels."""
        found = panel(name, title)
        field = found["fieldConfig"]["defaults"]
        if found["type"] == "table":
            heading = found["transformations"][0]["options"]["renameByName"].get("Value")
            field = column(found, heading) if heading else {}
        mapped = [pair for mapping in field.get("mappings", []) for pair in mapping["options"].items()]
        texts = {value: result["text"] for value, result in mapped}
        shown = {}
        for each in [each for target in found["targets"] for each in self.ask(target, **chosen)]:
            _, value = each.get("value") or each["values"][-1]
            shown[" ".join(each["metric"].get(label, "") for label in labels)] = texts.get(value, value)
        return shown


def hurried(folder):
    """The rules with no wait before an alert fires, and a namespace's GPUs, which would take a kubelet."""
    for path in RULES:
        text = re.sub(r"(?m)^ +interval: \w+\n", "", path.read_text())  # every group runs at the server's pace
        (folder / path.name).write_text(re.sub(r"(?m)^( +for): \w+", r"\1: 0s", text))
    pods = {"record": "gpu_node_namespace_gpus", "expr": "vector(3)", "labels": {"job": "test", "pod_namespace": "ml"}}
    (folder / "pods.rules.yml").write_text(json.dumps({"groups": [{"name": "pods", "rules": [pods]}]}))
    return sorted(folder.glob("*.rules.yml"))


@contextlib.contextmanager
def fleet_on(program, folder):
    with contextlib.ExitStack() as stack:
        sick, driverless, dead = Node(folder / "a", 7), Node(folder / "b", 2), Node(folder / "c", 1)
        rebooting = Node(folder / "d", 1)
        for node in (sick, driverless, dead, rebooting):
            stack.callback(node.close)
        act_out(sick)
        driverless.fail(None, nvml=9)
        now = time.time()
        leave_slurm_report(sick, drained_since=now - 9000, waiting_since=now - 7200, repair_stage="gave_up")
        leave_slurm_report(rebooting, drained_since=now - 600, repair_stage="rebooting")
        log = add_events(sick.state, IncidentLog(), IncidentEvent("returned_by_admin", 1, outage_seconds=90_000))
        leave_slurm_report(driverless, over_limit_at=time.time(), is_dry_run=True)
        exporters = {
            "sick": sick.start("--probe.interval=1h", f"--owners.job-mapping-dir={sick.folder / 'jobs'}"),
            "driverless": driverless.start(),
            "dead": dead.start("--probe.interval=0"),
            "rebooting": rebooting.start("--probe.interval=0"),
        }
        becomes(exporters["sick"].verdicts, VERDICTS)
        becomes(lambda: exporters["sick"].value("gpu_probe_success", gpu=5), 1)
        ports = [each.port for each in exporters.values()]
        sick.xid(0, 13)  # while job 77 is known to be there
        server = stack.enter_context(prometheus(folder / "server", ports, rules=hurried(folder), program=program))
        server.wait_for("count(gpu_exporter_build_info) == 4")
        server.wait_for('gpu_node:slurm:repair_stage{stage="rebooting"}')
        add_events(sick.state, log, *REPAIRS)
        exporters["dead"].stop()
        exporters["rebooting"].stop()
        server.wait_for("sum(job:gpu_state:sum) == 9 and on () up == 0")
        server.wait_for('gpu:symptom{reason="stuck_holder", gpu="0"}')
        yield Fleet(server, {name: f"127.0.0.1:{each.port}" for name, each in exporters.items()})


@pytest.mark.slow
@pytest.mark.parametrize("program", ["prometheus", "prometheus3"])
def test_every_query_has_an_answer_and_the_answers_are_true(program, tmp_path):
    """One test, because starting the fleet takes far longer than asking it."""
    with fleet_on(program, tmp_path) as fleet:
        every_query_has_an_answer(fleet)
        every_label_that_is_shown_exists(fleet)
        the_fleet_adds_up(fleet)
        the_repairs_add_up(fleet)
        the_node_tells_its_story(fleet)
        the_pickers_work(fleet)


def targets():
    return [(each, target) for name in DASHBOARDS for each in panels(name) for target in each["targets"]]


def every_query_has_an_answer(fleet):
    def unanswered():
        return {each["title"] for each, target in targets() if not fleet.ask(target)}

    # The sick node has no node-wide condition; the node without a driver shows that line below.
    # Nor has it kernel records besides Xids, and a stacked chart leaves zeros out.
    becomes(unanswered, {"Condition history", "Other kernel records in this boot"})


def every_label_that_is_shown_exists(fleet):
    """Prometheus drops empty labels, so those that this node doesn't fill are looked up in the catalogue."""
    unfilled = {"mig_uuid", "pod_uid", "pod_namespace", "pod_name", "user", "process"}
    assert unfilled <= {"mig_uuid", *FAMILIES["gpu_owner_processes"].labels}
    for each, target in targets():
        shown = set(re.findall(r"{{(\w+)}}", target.get("legendFormat", "")))
        for transformation in each.get("transformations", []):
            shown |= set(transformation["options"]["includeByName"]) - {"Value"}
        if answers := fleet.ask(target):
            assert shown - unfilled <= {label for one in answers for label in one["metric"]}, each["title"]


def the_fleet_adds_up(fleet):
    sick, driverless, dead, rebooting = fleet.nodes.values()
    counts = {"unavailable": "4", "unknown": "0", "degraded": "1", "busy": "2", "ready": "2"}
    assert {state: fleet.shown("fleet", state.capitalize())[""] for state in counts} == counts
    becomes(lambda: fleet.shown("fleet", "GPUs by state", "state"), {key: n for key, n in counts.items() if n != "0"})
    assert fleet.shown("fleet", "Exporters down") == {"": "2"}
    assert fleet.shown("fleet", "What is wrong where", "instance", "gpu", "remedy") == {
        f"{sick} 2 probe_failed": "unavailable",
        f"{sick} 3 gpu_lost": "unavailable",
        f"{sick} 4 mig_change_pending": "degraded",
        f"{driverless} all driver_not_loaded": "unavailable",
        f"{sick} 6 too_hot": "symptom",
        f"{dead} all exporter_down": "unknown",
        f"{rebooting} all exporter_down": "unknown",
    }
    alerts = {
        f"{sick} 2 probe_failed": "critical",
        f"{sick} 3 gpu_lost": "critical",
        f"{sick} 6 too_hot": "warning",
        f"{sick}  slurm_needs_admin": "warning",
        f"{dead}  exporter_down": "warning",
    }
    becomes(lambda: fleet.shown("fleet", "Firing alerts", "instance", "gpu", "reason").items() >= alerts.items(), True)
    lost_to = {"probe_failed", "gpu_lost", "driver_not_loaded"}
    becomes(lambda: set(fleet.shown("fleet", "GPU-hours lost", "reason")), lost_to)  # it takes a sample every 15 s
    assert set(fleet.shown("fleet", "Over the drain limit", "instance")) == {driverless}
    assert fleet.shown("fleet", "In a dry run") == {"": "1"}
    assert fleet.shown("fleet", "GPUs by namespace", "pod_namespace") == {"ml": "3"}
    assert "0" not in fleet.shown("fleet", "Sources that don't work", "source").values()
    # These came before the first scrape, so no counter ever rose. GPU 5 had Xid 13 twice.
    top = {"13 application": "3", "79 critical": "1"}
    assert fleet.shown("fleet", "Top Xids", "xid", "xid_severity") == top
    assert fleet.shown("fleet", "Top Xids", "xid", __range_s="0") == {}
    assert fleet.shown("fleet", "Failing probes", "phase", "error") == {"context CUDA_ERROR_DEVICE_UNAVAILABLE": "1"}


def the_repairs_add_up(fleet):
    sick, *_, rebooting = fleet.nodes.values()
    assert fleet.shown("fleet", "Under repair") == fleet.shown("fleet", "Repairs that gave up") == {"": "1"}
    waited = fleet.shown("fleet", "Drained by the Slurm hooks", "instance", "stage")
    assert float(waited.pop(f"{sick} gave_up")) // 3600 == 2
    assert waited == {f"{rebooting} rebooting": "not waiting yet"}
    # The return by an admin came before the first scrape, so it is not in the time range.
    means = {how: float(seconds) for how, seconds in fleet.shown("fleet", "Time from fault to return", "how").items()}
    assert means == pytest.approx({"after_repair": 1200, "by_itself": 700})
    # increase() overshoots while a series has only a few samples.
    becomes(lambda: fleet.shown("fleet", "Repaired"), {"": "2"})


def the_node_tells_its_story(fleet):
    states = {str(gpu): verdict.split()[0] for gpu, verdict in enumerate(VERDICTS)}
    assert fleet.shown("node", "State", "gpu") == fleet.shown("node", "GPUs", "gpu") == states
    assert fleet.shown("node", "Verdict") == {"": "GPUs can't be used"}
    assert fleet.shown("node", "Verdict", instance=fleet.nodes["dead"]) == {"": "State unknown"}
    assert fleet.shown("node", "Conditions and symptoms", "reason", gpu="6") == {"too_hot": "symptom"}
    assert fleet.shown("node", "Firing alerts", "alertname", gpu="6")["GpuTooHot"] == "warning"
    assert set(fleet.shown("node", "Jobs and pods hit", "gpu", "xid", "slurm_job")) == {"0 13 77"}
    conditions = fleet.shown("node", "Conditions and symptoms", "reason", gpu="0")
    assert conditions == {
        "exclusive_held": "busy",
        "exclusive_mode": "notice",
        "stuck_holder": "notice",
    }
    assert fleet.shown("node", "Compute mode", "gpu", gpu="0|1") == {"0": "exclusive_process", "1": "default"}
    assert fleet.shown("node", "MIG mode", "gpu", gpu="0|1|4") == {
        "0": "off",
        "1": "on",
        "4": "off, on after a reset",
    }
    assert fleet.shown("node", "MIG instances", "gpu") == {"1": "no"}
    assert fleet.shown("node", "Last probe", "gpu", gpu="2|5") == {"2": "failed", "5": "passed"}
    assert fleet.shown("node", "Who holds the GPUs", "gpu", "slurm_job") == {"0 77": "1", "1 77": "1"}
    assert set(fleet.shown("node", "Allocations", "gpu", "slurm_job")) == {"5 78"}

    [annotation] = DASHBOARDS["node"]["annotations"]["list"]
    [mark] = fleet.ask(annotation, gpu="3")
    assert mark["metric"]["xid"] == "79"
    assert float(mark["values"][-1][1]) == pytest.approx(time.time() * 1000, abs=3600_000), "in milliseconds"

    # GPUs that the driver never listed have no index, and must not merge into one row.
    driverless = {"instance": fleet.nodes["driverless"]}
    assert list(fleet.shown("node", "State", "pci_bus_id", **driverless).values()) == ["unavailable"] * 2
    assert fleet.shown("node", "Condition history", "reason", **driverless) == {"driver_not_loaded": "unavailable"}
    assert fleet.shown("node", "Exporter answers", instance=fleet.nodes["dead"]) == {"": "no"}


def the_pickers_work(fleet):
    offered = {}
    for variable in DASHBOARDS["node"]["templating"]["list"][1:-1]:
        series, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
        found = fleet.server.api("series", **{"match[]": fleet.expand(series)})
        offered[label] = {each[label] for each in found}
    assert offered == {"job": {"test"}, "instance": set(fleet.nodes.values()), "gpu": set("0123456")}
    assert fleet.shown("fleet", "What is wrong where", job="another") == {}

    def runbook_base(**chosen):
        variable = DASHBOARDS["node"]["templating"]["list"][-1]
        [found] = fleet.server.query(fleet.expand(variable["query"].removeprefix("query_result"), **chosen))
        return re.search(variable["regex"][1:-1], f'{{url="{found.labels["url"]}"}} 1')[1]

    assert runbook_base() == f"http://{fleet.nodes['sick']}"
    assert runbook_base(instance=fleet.nodes["dead"]) in {
        f"http://{fleet.nodes[name]}" for name in ("sick", "driverless")
    }


# The frame that Grafana's Prometheus plugin makes of an instant query, then Grafana's own transformations,
# matchers and formatting.
DRAW_TABLES = """
    const { lastValueFrom } = require("rxjs"), theme = grafana.createTheme();
    const transformers = [...new Set(Object.values(grafana.standardTransformers))];
    grafana.standardTransformersRegistry.setInit(() =>
      transformers.map((each) => ({ id: each.id, name: each.name, transformation: each })));
    const tables = {};
    for (const { name, panel, settings, answers } of given) {
      const labels = [...new Set(answers.flatMap((each) => Object.keys(each.metric)))];
      const raw = grafana.toDataFrame({ fields: [
        { name: "Time", type: "time", values: answers.map((each) => each.value[0] * 1000) },
        ...labels.map((name) => (
          { name, type: "string", values: answers.map((each) => each.metric[name] ?? "") })),
        { name: "Value", type: "number", values: answers.map((each) => Number(each.value[1])) },
      ] });
      const [frame] = await lastValueFrom(grafana.transformDataFrame(panel.transformations, [raw]));
      tables[name] = frame.fields.map((field) => {
        const applies = ({ matcher }) => grafana.getFieldMatcher(matcher)(field, frame, [frame]);
        const config = { ...settings[0], ...settings[1 + panel.fieldConfig.overrides.findIndex(applies)] };
        const display = grafana.getDisplayProcessor({ field: { ...field, config }, theme, timeZone: "utc" });
        const cells = field.values.map((value) => grafana.formattedValueToString(display(value)));
        return [grafana.getFieldDisplayName(field, frame), ...cells];
      });
    }
    return tables;"""


@pytest.mark.heavy
def test_grafanas_own_code_turns_the_answers_into_readable_tables(tmp_path):
    tables = [(name, each) for name in DASHBOARDS for each in panels(name) if each["type"] == "table"]
    with fleet_on("prometheus", tmp_path) as fleet:
        every_query_has_an_answer(fleet)
        given = [
            {
                "name": f"{name}: {each['title']}",
                "panel": each,
                "settings": settings(each),
                "answers": fleet.ask(each["targets"][0]),
            }
            for name, each in tables
        ]
    drawn = {name: list(zip(*columns, strict=True)) for name, columns in in_grafana(DRAW_TABLES, given).items()}

    for one in given:
        header = drawn[one["name"]][0]
        assert set(header) <= set(one["panel"]["transformations"][0]["options"]["renameByName"].values())
        assert one["panel"]["options"]["sortBy"][0]["displayName"] in header
    header, *rows = drawn["fleet: What is wrong where"]
    assert header == ("Node", "GPU", "PCI address", "Effect", "Reason", "Action", "What to do")
    lost, unloaded = WHAT_TO_DO["gpu_lost"], WHAT_TO_DO["driver_not_loaded"]
    assert (fleet.nodes["sick"], "3", "0000:48:00.0", "unavailable", "gpu_lost", "reboot", lost) in rows
    assert (
        fleet.nodes["driverless"],
        "all",
        "-",
        "unavailable",
        "driver_not_loaded",
        "configure",
        unloaded,
    ) in rows
    assert ("79", "critical", xids.summary(79), "1") in drawn["fleet: Top Xids"]
    assert ("off, on after a reset", "1") in drawn["fleet: MIG modes"]
    assert ("580.65.06", "13.0", "1") in drawn["fleet: Driver versions"]
    assert re.fullmatch(r"20\d\d-\d\d-\d\d \d\d:\d\d:\d\d", drawn["node: Xids"][1][0])
