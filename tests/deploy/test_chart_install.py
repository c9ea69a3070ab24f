"""The chart on a real API server, with the real DaemonSet controller and scheduler."""

import json
import shutil

import pytest
from cluster import control_plane
from deploying import CHART, EVERYTHING, NAME, RELEASED_VALUES
from installing import CHECKED, CLIENT, GROUP, add_namespace, add_node, define, deploy, label, refusal, wait_for_pods

pytestmark = pytest.mark.heavy


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with control_plane(tmp_path_factory.mktemp("cluster")) as cluster:
        define(cluster, "ServiceMonitor")
        define(cluster, "PrometheusRule")
        cluster.create("/apis/node.k8s.io/v1/runtimeclasses", "nvidia", handler="nvidia")
        add_node(cluster, "cpu", {})
        for name in ("a", "b"):
            add_node(cluster, name, {CLIENT: "true", "nvidia.com/gpu.present": "true", "pool": name})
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
        "env": [{"name": "TZ", "value": "UTC"}, {"name": "NODE_NAME", "value": "mine"}],
        "image": {"digest": "sha256:" + "a" * 64},
        "securityContext": {"seLinuxOptions": {"type": "spc_t"}},
        "extraVolumes": [{"name": "jobs", "hostPath": {"path": "/run/jobs"}}],
        "extraVolumeMounts": [{"name": "jobs", "mountPath": "/run/jobs"}],
        "resourceClaims": [{"name": "gpus", "resourceClaimTemplateName": "mine"}],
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
    deploy(cluster, "aside", {})
    wait_for_pods(cluster, "aside", "a", "b")

    label(cluster, "a", {CLIENT: "paused-for-driver-upgrade"})
    wait_for_pods(cluster, "aside", "b")
    # A kubelet would do this once the container had ended.
    cluster.call("/api/v1/namespaces/aside/pods?fieldSelector=spec.nodeName=a", "DELETE", {"gracePeriodSeconds": 0})
    label(cluster, "a", {CLIENT: "true"})
    wait_for_pods(cluster, "aside", "a", "b")


def test_a_release_of_0_1_0_upgrades_with_its_own_values(cluster, tmp_path):
    """Helm then gives the templates the old chart's defaults, and none of the new."""
    shutil.copy(CHART / "Chart.yaml", tmp_path)
    shutil.copy(RELEASED_VALUES, tmp_path / "values.yaml")
    deploy(cluster, "old", EVERYTHING | {"privileged": True}, chart=tmp_path)
    deploy(cluster, "old", {}, "--reuse-values")
    container = wait_for_pods(cluster, "old", "a", "b")[0]["spec"]["containers"][0]
    assert (container["image"].partition(":")[0], container["imagePullPolicy"]) == (NAME, "IfNotPresent")
    deploy(cluster, "old", {"containerLogs": {"enabled": True}, "clusterChecks": "always"}, "--reuse-values")


def test_every_obstacle_is_named_at_once_and_nothing_is_installed(cluster):
    add_namespace(cluster, "strict", {"pod-security.kubernetes.io/enforce": "baseline"})
    values = {"runtimeClassName": "nvidai", "priorityClassName": "high", "nodeSelector": {"pool": "c"}}
    refused = refusal(cluster, "strict", values | CHECKED)
    for obstacle in ("RuntimeClass nvidai", "PriorityClass high", "level baseline", "No node would get a pod"):
        assert obstacle in refused
    assert cluster.items("/apis/apps/v1/namespaces/strict/daemonsets") == []
    deploy(cluster, "strict", values)  # as with 0.1.0, since all of that may be put right later


def test_an_upgrade_is_checked_only_if_asked_and_may_be_of_an_empty_pool(cluster):
    deploy(cluster, "later", CHECKED)
    deploy(cluster, "later", CHECKED | {"runtimeClassName": "nvidai"})
    assert "RuntimeClass" in refusal(cluster, "later", {"runtimeClassName": "nvidai", "clusterChecks": "always"})
    assert "leave out 2" in deploy(cluster, "later", {"nodeSelector": {"pool": "c"}, "clusterChecks": "always"})


def test_the_notes_tell_of_nodes_left_out_and_of_a_missing_secret(cluster):
    notes = deploy(cluster, "partly", CHECKED | {"nodeSelector": {"pool": "a"}, "webConfigSecret": "web"})
    assert "leave out 1 of the GPU nodes, such as b." in notes
    assert "until the Secret web has" in notes


def test_someone_who_may_not_read_the_cluster_can_install_or_is_told_how(cluster):
    add_namespace(cluster, "team", {})
    rbac = "/apis/rbac.authorization.k8s.io/v1/namespaces/team/rolebindings"
    role = {"kind": "ClusterRole", "name": "cluster-admin"}
    cluster.create(rbac, "ann", roleRef=role, subjects=[{"kind": "User", "name": "ann"}])
    install = ["install", NAME, CHART, "--namespace=team", "--kube-as-user=ann", "--values=-"]
    with pytest.raises(AssertionError, match=r"(?s)set clusterChecks=never.*forbidden"):
        cluster.helm(*install, input=json.dumps(CHECKED))
    cluster.helm(*install, input="{}")


def test_an_empty_cluster_lacks_the_prometheus_operator_and_may_get_its_nodes_later(tmp_path):
    with control_plane(tmp_path) as empty:
        values = CHECKED | {"runtimeClassName": ""}
        refused = refusal(empty, "early", values | EVERYTHING)
        assert "no kind ServiceMonitor" in refused
        assert "no kind PrometheusRule" in refused
        assert "No node matches" in deploy(empty, "early", values)

        assert "The GPU Operator is not installed" in deploy(empty, "before", {})
        define(empty, "ClusterPolicy", "nvidia.com")
        assert "The GPU Operator is not installed" not in deploy(empty, "after", {})
