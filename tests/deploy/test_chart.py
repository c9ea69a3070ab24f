"""What the chart renders."""

import argparse
import json
import os
import shutil

import pytest
import yaml
from deploying import CHART, EVERYTHING, NAME, RELEASED_VALUES, pod_of, render, run, template

from gpu_health import __version__
from gpu_health.config.loading import SETTINGS, load
from programs import ROOT, missing, need
from servers import RULES


def exporter(values):
    (container,) = pod_of(render(values))["containers"]
    return container


def variables(container):
    return {each["name"]: each.get("value") for each in container["env"]}


def test_helm_has_no_complaint():
    run(need("helm"), "lint", "--strict", CHART, "--values=-", input=json.dumps(EVERYTHING))


def test_it_has_the_programs_version():
    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"] == __version__


def test_by_default_it_has_no_privilege_and_takes_no_gpu():
    objects = render({})
    pod = pod_of(objects)
    assert sorted(objects) == ["ConfigMap", "DaemonSet", "Service"]
    assert pod["automountServiceAccountToken"] is False
    assert pod["containers"][0]["securityContext"] == {
        "runAsUser": 60723,
        "runAsGroup": 60723,
        "runAsNonRoot": True,
        "readOnlyRootFilesystem": True,
        "allowPrivilegeEscalation": False,
        "capabilities": {"drop": ["ALL"]},
    }
    assert "nvidia.com" not in json.dumps(pod["containers"])
    assert [each["name"] for each in pod["volumes"] if "hostPath" in each] == ["state"]


def test_only_a_privileged_container_asks_for_mig_monitoring():
    assert "NVIDIA_MIG_MONITOR_DEVICES" not in variables(exporter({"podResources": {"enabled": True}}))
    container = exporter({"privileged": True})
    assert container["securityContext"]["privileged"]
    assert variables(container)["NVIDIA_MIG_MONITOR_DEVICES"] == "all"


def test_sys_admin_alone_asks_for_it_too_and_needs_no_root():
    container = exporter({"securityContext": {"capabilities": {"add": ["SYS_ADMIN"]}}})
    assert container["securityContext"]["capabilities"] == {"drop": ["ALL"], "add": ["SYS_ADMIN"]}
    assert container["securityContext"]["runAsNonRoot"]
    assert variables(container)["NVIDIA_MIG_MONITOR_DEVICES"] == "all"


def test_a_sites_own_parts_reach_the_pod():
    digest = "sha256:" + "a" * 64
    values = {
        "image": {"repository": "example.org:5000/exporter", "tag": "1", "digest": digest},
        "securityContext": {"runAsUser": 1000670000, "runAsGroup": 0},
        "env": [{"name": "POD_NAME", "value": "mine"}],
        "extraVolumes": [{"name": "jobs", "emptyDir": {}}],
        "extraVolumeMounts": [{"name": "jobs", "mountPath": "/jobs"}],
        "resourceClaims": [{"name": "gpus", "resourceClaimName": "mine"}],
    }
    pod = pod_of(render(values))
    (setup,), (container,) = pod["initContainers"], pod["containers"]
    assert setup["image"] == container["image"] == f"example.org:5000/exporter:1@{digest}"
    assert "1000670000:0" in setup["command"]
    assert [each for each in container["env"] if each["name"] == "POD_NAME"] == values["env"]
    assert {"name": "NODE_NAME", "valueFrom": {"fieldRef": {"fieldPath": "spec.nodeName"}}} in container["env"]
    assert pod["volumes"][-1:] == values["extraVolumes"]
    assert container["volumeMounts"][-1:] == values["extraVolumeMounts"]
    assert pod["resourceClaims"] == values["resourceClaims"]
    assert container["resources"]["claims"] == [{"name": "gpus"}]


@pytest.mark.parametrize(
    ("values", "said"),
    [
        ({}, "all"),
        ({"resources": {"limits": {"nvidia.com/gpu": 1}}}, None),
        ({"env": [{"name": "NVIDIA_VISIBLE_DEVICES", "value": "0"}]}, None),
        ({"dra": {"enabled": True}}, None),
        ({"resourceClaims": [{"name": "gpus", "resourceClaimName": "mine"}]}, None),
    ],
)
def test_the_pod_is_told_whether_it_asks_for_every_gpu(values, said):
    assert variables(pod_of(render(values))["containers"][0]).get("POD_GPUS") == said


def test_the_state_folder_is_taken_over_again_though_it_is_private(tmp_path):
    if os.geteuid() != 0:
        missing("root")
    (setup,) = pod_of(render({}))["initContainers"]
    kept = "".join(f",+{name.lower()}" for name in setup["securityContext"]["capabilities"]["add"])
    state = tmp_path / "state"
    state.mkdir(0o700)
    for _ in range(2):
        run(need("setpriv"), f"--bounding-set=-all{kept}", "--inh-caps=-all", *setup["command"][:-1], state)
    assert state.stat().st_uid == 60723


def test_on_gke_the_loader_looks_in_the_hosts_driver():
    gke = [f"--values={CHART}/platforms/gke.yaml"]
    assert "set image.repository" in template({}, options=gke).stderr
    pod = pod_of(render({"image": {"repository": "mine"}}, options=gke))
    (container,) = pod["containers"]
    (volume,) = (each for each in pod["volumes"] if each.get("hostPath") == {"path": "/home/kubernetes/bin/nvidia"})
    (mount,) = (each for each in container["volumeMounts"] if each["name"] == volume["name"])
    assert variables(container)["LD_LIBRARY_PATH"] == f"{mount['mountPath']}/lib64"
    assert "runtimeClassName" not in pod


@pytest.mark.slow
def test_the_values_of_0_1_0_give_todays_defaults(tmp_path):
    """As under --reuse-values, where they are all that the templates get."""
    old = shutil.copytree(CHART, tmp_path / NAME)
    shutil.copy(RELEASED_VALUES, old / "values.yaml")
    assert render(EVERYTHING, old) == render(EVERYTHING)


def test_the_notes_warn_of_what_may_not_work():
    def warnings(values):
        command = [need("helm"), "install", NAME, CHART, "--dry-run=client", "--values=-"]
        notes = run(*command, input=json.dumps(values)).partition("NOTES:")[2]
        return [" ".join(each.split()[:3]) for each in notes.split("WARNING:")[1:]]

    without_operator = {"gpuOperatorLabel": "", "nodeSelector": {"gpu": "yes"}}
    assert warnings({"image": {"repository": "mine"}, "privileged": True} | without_operator) == []
    doubtful = {
        "resources": {"limits": {"nvidia.com/gpu": 1}},
        "env": [{"name": "NVIDIA_MIG_MONITOR_DEVICES", "value": "all"}],
        "prometheusRule": {"enabled": True},
    }
    assert warnings(doubtful) == [
        "No image is",
        "The GPU Operator",
        "resources asks for",
        "The NVIDIA runtime",
        "These pods can't",
        "The alerts are",
    ]


@pytest.mark.parametrize(
    ("values", "selector"),
    [
        ({"nodeSelector": {"pool": "a"}}, {"nvidia.com/gpu.deploy.client": "true", "pool": "a"}),
        ({"gpuOperatorLabel": "old/label"}, {"old/label": "true"}),
        ({"gpuOperatorLabel": "", "nodeSelector": {"pool": "a"}}, {"pool": "a"}),
    ],
)
def test_the_operators_label_is_in_the_node_selector(values, selector):
    assert pod_of(render(values))["nodeSelector"] == selector


def test_probes_need_no_login_behind_a_web_config():
    assert exporter({})["livenessProbe"]["httpGet"]["path"] == "/-/healthy"
    container = exporter({"webConfigSecret": "web"})
    assert container["livenessProbe"]["exec"]["command"] == ["healthcheck", "/-/healthy"]
    assert container["readinessProbe"]["exec"]["command"] == ["healthcheck", "/-/ready"]


def test_a_host_port_is_off_by_default_and_on_loopback_only():
    port = {"name": "metrics", "containerPort": 9723}
    assert exporter({})["ports"] == [port]
    assert exporter({"hostPort": 9724})["ports"] == [port | {"hostPort": 9724, "hostIP": "127.0.0.1"}]


def test_new_settings_replace_the_pods():
    before, after = (render({"config": {"expect": {"gpus": n}}})["DaemonSet"][0] for n in (4, 8))
    assert before["spec"]["template"] != after["spec"]["template"]


def test_every_setting_may_be_given_in_each_way_that_the_exporter_reads(tmp_path):
    listed = (CHART / "templates/_settings.tpl").read_text().partition("-}}")[2].partition("{{")[0].split()
    assert listed == [name + "_*" * ("=" in each.kind) for name, each in SETTINGS.items()]
    config = {
        "expect": {"gpus": 8, "compute-mode": "default"},
        "Probe.In_Use": True,
        "--poll.interval": "1s",
        "GPU_HEALTH_LOG_LEVEL": "debug",
        "xid": {"severity": {"109": "critical"}},
        "condition.effect.persistence_off": "degraded",
        "history": {},
    }
    file = tmp_path / "config.yml"
    file.write_text(render({"config": config})["ConfigMap"][0]["data"]["config.yml"])
    settings = load(argparse.Namespace(config_file=file, **dict.fromkeys(SETTINGS)), {})
    assert (settings.expect_gpus, settings.probe_in_use, settings.xid_severity) == (8, True, {109: "critical"})


def test_a_key_that_would_stop_every_pod_is_refused():
    config = {"expect": {"gpu": 8, "mig": "enabled"}, "poll": 0, "nonsense": {}}
    assert "no setting is called expect.gpu or nonsense or poll." in template({"config": config}).stderr


def test_a_sites_relabelings_follow_ours():
    extra = {"targetLabel": "cluster", "replacement": "a"}
    values = {"serviceMonitor": {"enabled": True, "endpoint": {"scheme": "https", "relabelings": [extra]}}}
    (endpoint,) = render(values)["ServiceMonitor"][0]["spec"]["endpoints"]
    assert endpoint["scheme"] == "https"
    assert endpoint["relabelings"][0]["targetLabel"] == "instance"
    assert endpoint["relabelings"][-1] == extra


@pytest.mark.parametrize("base", ["", "https://wiki.example.org/gpus/"])
def test_runbooks_are_linked_at_the_sites_base_or_else_at_the_service(base):
    objects = render({"prometheusRule": {"enabled": True, "runbookBase": base}})
    [rule] = objects["PrometheusRule"][0]["spec"]["groups"][-1]["rules"]
    service = "http://{name}.{namespace}.svc:9723/".format_map(objects["Service"][0]["metadata"])
    assert (rule["record"], rule["labels"]) == ("gpu:runbook_base", {"url": base or service})


@pytest.mark.slow
def test_a_packaged_chart_has_the_repositorys_rules_and_dashboards(tmp_path):
    run(need("helm"), "package", CHART, "--destination", tmp_path)
    objects = render(EVERYTHING, next(tmp_path.glob("*.tgz")))

    groups = [group for path in RULES for group in yaml.safe_load(path.read_text())["groups"]]
    assert objects["PrometheusRule"][0]["spec"]["groups"][:-1] == groups

    labelled = [each for each in objects["ConfigMap"] if "grafana_dashboard" in each["metadata"]["labels"]]
    shipped = {name: json.loads(text) for each in labelled for name, text in each["data"].items()}
    sources = (ROOT / "grafana/dashboards").glob("*.json")
    assert shipped == {f"{NAME}-{path.name}": json.loads(path.read_text()) for path in sources}


@pytest.mark.parametrize(
    ("values", "named"),
    [
        ({"priviliged": True}, "priviliged"),
        ({"serviceMonitor": {"enbled": True}}, "enbled"),
        ({"prometheusRule": {"runbookBase": "wiki.example.org"}}, "runbookBase"),
        ({"port": 99999}, "port"),
        ({"hostPort": 99999}, "hostPort"),
        ({"hostPort": True}, "hostPort"),
        ({"stateHostPath": "/var/lib"}, "stateHostPath"),
        ({"nodeSelector": {"gpu": True}}, "nodeSelector"),
        ({"gpuOperatorLabel": ""}, "choose the GPU nodes"),
        ({"image": {"digest": "abc"}}, "digest"),
        ({"image": {"repository": "example.org:5000/exporter:0.2.0"}}, "takes only the image's name"),
        ({"securityContext": {"privileged": True}}, "securityContext.privileged"),
        ({"privileged": True, "securityContext": {"allowPrivilegeEscalation": False}}, "allowPrivilegeEscalation"),
        ({"privileged": True, "securityContext": {"runAsNonRoot": True}}, "runAsNonRoot"),
        ({"podResources": {"enabled": True}, "securityContext": {"runAsUser": 1}}, "needs root"),
        ({"securityContext": {"capabilities": {"add": ["CAP_SYS_ADMIN"]}}}, "calls it SYS_ADMIN"),
        ({"hostDriverPath": "/opt/nvidia"}, "privileged=true"),
        ({"extraVolumes": [{"name": "state"}]}, "state is taken"),
        ({"extraVolumeMounts": [{"name": "jobs", "mountPath": "/jobs"}]}, "has no jobs"),
        ({"resourceClaims": [{"name": "gpus"}]}, "gpus needs either"),
        ({"priorityClassQuota": True}, "needs a priorityClassName"),
        ({"prometheusRule": {"enabled": True, "disabledAlerts": ["GpuTooCold"]}}, "no alert is called GpuTooCold"),
    ],
)
def test_bad_values_are_refused_by_name(values, named):
    result = template(values)
    assert result.returncode != 0
    assert named in result.stderr
