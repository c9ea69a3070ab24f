"""The chart on a real API server, with the real DaemonSet controller and scheduler."""

import json

import pytest
from cluster import control_plane
from deploying import CHART, EVERYTHING, NAME

pytestmark = pytest.mark.heavy

GROUP = "monitoring.coreos.com"
LABEL = "nvidia.com/gpu.deploy.client"


def define(cluster, kind):
    """One of the Prometheus Operator's kinds, without its schema."""
    plural = f"{kind.lower()}s"
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    spec = {
        "group": GROUP,
        "scope": "Namespaced",
        "names": {"kind": kind, "plural": plural},
        "versions": [{"name": "v1", "served": True, "storage": True, "schema": schema}],
    }
    cluster.create("/apis/apiextensions.k8s.io/v1/customresourcedefinitions", f"{plural}.{GROUP}", spec=spec)
    cluster.until(lambda: cluster.has(f"/apis/{GROUP}/v1/{plural}"), kind)


def label(cluster, node, value):
    cluster.call(f"/api/v1/nodes/{node}", "PATCH", {"metadata": {"labels": {LABEL: value}}})


def deploy(cluster, namespace, values):
    options = ["--namespace", namespace, "--create-namespace", "--values=-"]
    cluster.helm("upgrade", "--install", NAME, CHART, *options, input=json.dumps(values))


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with control_plane(tmp_path_factory.mktemp("cluster")) as cluster:
        define(cluster, "ServiceMonitor")
        define(cluster, "PrometheusRule")
        cluster.create("/apis/node.k8s.io/v1/runtimeclasses", "nvidia", handler="nvidia")
        yield cluster


def test_it_installs_upgrades_and_uninstalls(cluster):
    def objects(api, plural):
        return cluster.items(f"{api}/namespaces/life/{plural}?labelSelector=app.kubernetes.io/name={NAME}")

    deploy(cluster, "life", {})
    assert len(objects("/api/v1", "services")) == 1

    every_option = EVERYTHING | {
        "config": {"expect": {"gpus": 8}},
        "port": 9400,
        "privileged": True,
        "webConfigSecret": "web",
        "podResources": {"enabled": True},
        "podLabels": {"team": "a"},
        "podAnnotations": {"note": "b"},
        "priorityClassName": "system-node-critical",
        "imagePullSecrets": [{"name": "pull"}],
        "env": [{"name": "TZ", "value": "UTC"}],
    }
    deploy(cluster, "life", every_option)
    (daemons,) = objects("/apis/apps/v1", "daemonsets")
    assert daemons["spec"]["template"]["spec"]["containers"][0]["ports"][0]["containerPort"] == 9400
    assert objects(f"/apis/{GROUP}/v1", "prometheusrules")[0]["spec"]["groups"]
    (monitor,) = objects(f"/apis/{GROUP}/v1", "servicemonitors")
    (service,) = objects("/api/v1", "services")
    assert monitor["spec"]["selector"]["matchLabels"].items() <= service["metadata"]["labels"].items()
    assert service["metadata"]["labels"][monitor["spec"]["jobLabel"]] == NAME
    assert service["spec"]["selector"].items() <= daemons["spec"]["template"]["metadata"]["labels"].items()

    cluster.helm("uninstall", NAME, "--namespace", "life")
    assert objects("/apis/apps/v1", "daemonsets") == objects("/api/v1", "configmaps") == []


def test_pods_go_to_gpu_nodes_and_step_aside_for_a_driver_upgrade(cluster):
    pods = "/api/v1/namespaces/aside/pods"

    def wait_for_pods_on(*nodes):
        def placed():
            staying = [pod for pod in cluster.items(pods) if "deletionTimestamp" not in pod["metadata"]]
            return sorted(pod["spec"].get("nodeName", "") for pod in staying)

        cluster.until(lambda: placed() == list(nodes), f"pods on {nodes}")

    no_gpu_to_spare = {"allocatable": {"cpu": "1", "memory": "1Gi", "pods": "10"}}
    for name, taints in {"cpu": [], "gpu": [], "sick": [{"key": "broken", "effect": "NoExecute"}]}.items():
        cluster.create("/api/v1/nodes", name, spec={"taints": taints}, status=no_gpu_to_spare)
    label(cluster, "gpu", "true")
    label(cluster, "sick", "true")
    deploy(cluster, "aside", {})
    wait_for_pods_on("gpu", "sick")

    label(cluster, "gpu", "paused-for-driver-upgrade")
    wait_for_pods_on("sick")
    # A kubelet would do this once the container had ended.
    cluster.call(f"{pods}?fieldSelector=spec.nodeName=gpu", "DELETE", {"gracePeriodSeconds": 0})
    label(cluster, "gpu", "true")
    wait_for_pods_on("gpu", "sick")
