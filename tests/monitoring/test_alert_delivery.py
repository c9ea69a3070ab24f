"""The whole way: the real exporter, the shipped rules and Alertmanager config, and a webhook.

Only the waits are shortened.
"""

import json
import urllib.request

import pytest
import yaml

from programs import ROOT
from rig import JOB, becomes
from servers import RULES, alertmanager, prometheus, webhook

SCRAPE = {"job_name": "any-name", "relabel_configs": [{"target_label": "rack", "replacement": "7"}]}


@pytest.fixture
def hook():
    with webhook() as started:
        yield started


@pytest.fixture
def manager(tmp_path, hook):
    config = yaml.safe_load((ROOT / "prometheus/alertmanager.yml").read_text())
    config["route"] |= {"group_wait": "0s", "group_interval": "200ms"}
    for receiver in config["receivers"]:
        receiver["webhook_configs"] = [{"url": f"{hook.url}/{receiver['name']}"}]
    with alertmanager(tmp_path, config) as started:
        yield started


def hurried_rules(folder):
    """The waits of pages become 2 s. Tickets keep theirs, so they show as pending and are never sent."""
    for path in RULES:
        # A few late scrapes on a busy machine must not count as a condition that comes and goes.
        text = path.read_text().replace("onset[15m]", "onset[2s]").replace("interval: 2m", "interval: 1s")
        (folder / path.name).write_text(text.replace("for: 2m", "for: 2s"))
    return [folder / path.name for path in RULES]


def delivered(hook, status):
    return [(path, alert) for path, message in hook.calls for alert in message["alerts"] if alert["status"] == status]


@pytest.mark.slow
@pytest.mark.parametrize("program", ["prometheus", "prometheus3"])
def test_a_fault_pages_once_and_its_repair_resolves_the_page(tmp_path, make_node, manager, hook, program):
    node = make_node(gpus=3)
    node.set(0, mode="exclusive_process")
    node.run(0, JOB, 81000)
    node.read(0, utilization=100)
    exporter = node.start()
    config = {
        "global": {"external_labels": {"runbook_base": "https://git.example.org/gpus/"}},
        "alerting": {"alertmanagers": [{"static_configs": [{"targets": [f"127.0.0.1:{manager.port}"]}]}]},
    }
    rules = hurried_rules(tmp_path)
    with prometheus(
        tmp_path,
        [exporter.port],
        rules=rules,
        scrape=SCRAPE,
        config=config,
        interval="500ms",
        program=program,
    ) as server:

        def alerts():
            return [(each.labels["alertname"], each.labels.get("gpu")) for each in server.query("ALERTS")]

        server.wait_for("count_over_time(gpu_node:up[1m]) > 2")
        becomes(alerts, [])  # however hard GPU 0 works

        # An uncontained memory error, with all that follows from it.
        node.read(1, recovery_action=1, remap_pending=1, ecc_uncorrected=1)
        becomes(lambda: "reset_required" in exporter.verdict(1), True)
        node.xid(1, 95)
        node.xid(1, 63)
        node.fail(1, cuCtxCreate=46)
        [(path, page), *_] = server.until(lambda: delivered(hook, "firing"), "the page")
        assert path == "/page"
        assert page["labels"].items() >= {
            ("alertname", "GpuNeedsRepair"),
            ("reason", "reset_required"),
            ("action", "reset"),
            ("gpu", "1"),
            ("pci_bus_id", node.gpus[1]["address"]),
            ("rack", "7"),
        }
        assert page["annotations"]["description"].startswith(f"GPU 1 at {node.gpus[1]['address']} on 127.0.0.1:")
        assert page["annotations"]["runbook_url"].endswith("example.org/gpus/docs/runbooks/reset_required.md")
        server.wait_for('count(gpu:problem:rank{gpu="1"}) >= 4')
        becomes(alerts, [("GpuNeedsRepair", "1")])

        # The runbook's steps, with the simulator doing the reset.
        assert node.command("pause", "--for=1m").returncode == 0
        node.repair(1)
        assert node.command("clear", "--gpus=1").returncode == 0
        assert node.command("resume").returncode == 0
        becomes(lambda: exporter.verdict(1), "ready")
        server.until(lambda: delivered(hook, "resolved"), "the resolution")
        becomes(alerts, [])  # Xid 63 is still recent, and is no news
        assert delivered(hook, "resolved")[0][1]["fingerprint"] == page["fingerprint"]
        assert {rule["health"] for group in server.api("rules")["groups"] for rule in group["rules"]} == {"ok"}


@pytest.mark.slow
def test_a_hung_node_pages_once_through_the_exporters_death_and_restart(tmp_path, make_node, manager, hook):
    node = make_node(gpus=2)
    flags = ["--poll.timeout=2s", "--probe.interval=0"]
    exporter = node.start(*flags)
    config = {"alerting": {"alertmanagers": [{"static_configs": [{"targets": [f"127.0.0.1:{manager.port}"]}]}]}}
    with prometheus(
        tmp_path, [exporter.port], rules=hurried_rules(tmp_path), config=config, interval="500ms"
    ) as server:
        node.fail(None, nvml="hang")
        server.wait_for('count(ALERTS{alertstate="firing", reason="driver_hung"}) == 2')
        [message, *_] = server.until(lambda: [sent for _, sent in hook.calls if len(sent["alerts"]) == 2], "the page")
        summary = f"Simulated: GPU unavailable on 127.0.0.1:{exporter.port}: driver_hung"
        assert message["commonAnnotations"]["summary"] == summary
        assert message["commonAnnotations"]["runbook_url"] == f"{exporter.url}/docs/runbooks/driver_hung.md"

        exporter.stop()
        server.wait_for("max_over_time(up[4s]) == 0")
        node.start(*flags, f"--web.listen-address=127.0.0.1:{exporter.port}")
        server.wait_for('count_over_time(gpu_node_condition{reason="driver_hung"}[1m]) > 10')
        assert len(server.query('last_over_time(ALERTS{alertstate="firing"}[10m])')) == 2
        assert len(server.query('ALERTS{alertstate="firing"}')) == 2
        assert delivered(hook, "resolved") == []


def test_alertmanager_routes_by_severity_and_holds_back_what_can_wait(manager):
    gpu = {"scope": "gpu", "gpu": "0"}
    cases = [
        ("GpuNodeNeedsRepair", "a", "critical", {}, "page"),
        ("GpuExporterBlind", "a", "warning", {}, "inhibited"),
        ("GpuSlurmNeedsAdmin", "a", "warning", {"stage": "gave_up"}, "ticket"),
        ("GpuNodeNeedsRepair", "d", "warning", {}, "ticket"),
        ("GpuExporterBlind", "d", "warning", {}, "ticket"),
        ("GpuNeedsRepair", "e", "warning", gpu, "ticket"),
        ("DiskFull", "a", "warning", {}, "ticket"),
        ("GpuNeedsRepair", "b", "critical", gpu, "page"),
        ("GpuXidWarning", "b", "warning", gpu, "inhibited"),
        ("GpuXidWarning", "b", "warning", gpu | {"gpu": "1"}, "ticket"),
        ("GpuNoneAvailableOnNode", "b", "info", {}, "inhibited"),
        ("GpuNoneAvailableOnNode", "c", "info", {}, "nobody"),
    ]
    alerts = [
        {"labels": {"alertname": name, "instance": node, "severity": severity, "case": f"{number:02}", **more}}
        for number, (name, node, severity, more, _) in enumerate(cases)
    ]
    url = f"{manager.url}/api/v2/alerts"
    post = urllib.request.Request(url, json.dumps(alerts).encode(), {"Content-Type": "application/json"})
    urllib.request.urlopen(post).close()

    def fates():
        with urllib.request.urlopen(url) as response:
            held = sorted(json.load(response), key=lambda alert: alert["labels"]["case"])
        return ["inhibited" if each["status"]["inhibitedBy"] else each["receivers"][0]["name"] for each in held]

    becomes(fates, [case[-1] for case in cases])
