"""Each platform's command from the docs, on a control plane with nodes like that platform's."""

import contextlib
import json
import re
import shlex
import urllib.error

import pytest
from cluster import control_plane
from deploying import CHART
from installing import CHECKED, CLIENT, add_namespace, add_node, deploy, label, refusal, wait_for_pods

from programs import ROOT

pytestmark = pytest.mark.heavy

GPU_TAINT = [{"key": "nvidia.com/gpu", "value": "present", "effect": "NoSchedule"}]
PRESENT = {"nvidia.com/gpu.present": "true"}
DRA = "/apis/resource.k8s.io/v1"
IMAGE = {"image": {"repository": "registry.example.org/exporter"}}


def install(cluster, platform):
    page = (ROOT / "docs/kubernetes.md").read_text().replace("\\\n", "")
    (command,) = re.findall(rf"(?m)^helm (.*/{platform}\.yaml.*)", page)
    notes = cluster.helm(*shlex.split(command.replace("$IMAGE", IMAGE["image"]["repository"])), cwd=ROOT)
    assert "WARNING" not in notes


def values_of(platform):
    return f"--values={CHART}/platforms/{platform}.yaml"


def test_gpu_operator(tmp_path):
    with control_plane(tmp_path) as cluster:
        add_namespace(cluster, "gpu-operator", {"pod-security.kubernetes.io/enforce": "privileged"})
        cluster.create("/apis/node.k8s.io/v1/runtimeclasses", "nvidia", handler="nvidia")
        add_node(cluster, "cpu", {})
        add_node(cluster, "gpu", PRESENT | {CLIENT: "true"}, GPU_TAINT)
        add_node(cluster, "sick", PRESENT | {CLIENT: "true"}, [{"key": "broken", "effect": "NoExecute"}])
        add_node(cluster, "changing", PRESENT | {CLIENT: "paused-for-mig-change"})
        add_node(cluster, "vms", PRESENT | {CLIENT: "true", "nvidia.com/gpu.deploy.sandbox-validator": "true"})

        install(cluster, "gpu-operator")
        wait_for_pods(cluster, "gpu-operator", "gpu", "sick")

        label(cluster, "gpu", {CLIENT: "paused-for-driver-upgrade"})
        label(cluster, "changing", {CLIENT: "true"})
        wait_for_pods(cluster, "gpu-operator", "changing", "sick")


def test_gpu_operator_with_dra(tmp_path):
    def given(claim):
        path = f"{DRA}/namespaces/{claim}"
        allocation = cluster.until(lambda: json.loads(cluster.call(path))["status"].get("allocation"), claim)
        return sorted(each["device"] for each in allocation["devices"]["results"])

    with control_plane(tmp_path, controllers=["resourceclaim-controller"]) as cluster:
        add_node(cluster, "cpu", {})
        add_node(cluster, "gpu", PRESENT | {"nvidia.com/gpu.deploy.dcgm-exporter-dra": "true"}, GPU_TAINT)
        assert "That node's labels suggest platforms/gpu-operator-dra.yaml" in refusal(cluster, "other", CHECKED)
        refused = refusal(cluster, "other", IMAGE, values_of("gpu-operator-dra"))
        assert "no DeviceClass gpu.nvidia.com" in refused
        assert "kubectl label namespace other resource.kubernetes.io/admin-access=true" in refused

        add_namespace(cluster, "gpu-operator", {"resource.kubernetes.io/admin-access": "true"})
        ours = {"cel": {"expression": "device.driver == 'gpu.nvidia.com'"}}
        cluster.create(f"{DRA}/deviceclasses", "gpu.nvidia.com", spec={"selectors": [ours]})
        pool = {"name": "gpu", "generation": 1, "resourceSliceCount": 1}
        devices = [{"name": "gpu-0"}, {"name": "gpu-1"}]
        offer = {"driver": "gpu.nvidia.com", "nodeName": "gpu", "pool": pool, "devices": devices}
        cluster.create(f"{DRA}/resourceslices", "gpu", spec=offer)

        install(cluster, "gpu-operator-dra")
        (pod,) = wait_for_pods(cluster, "gpu-operator", "gpu")
        (claim,) = pod["status"]["resourceClaimStatuses"]
        assert pod["spec"]["containers"][0]["resources"]["claims"] == [{"name": claim["name"]}]
        assert given(f"gpu-operator/resourceclaims/{claim['resourceClaimName']}") == ["gpu-0", "gpu-1"]

        both = {"name": "gpus", "exactly": {"deviceClassName": "gpu.nvidia.com", "count": 2}}
        cluster.create(f"{DRA}/namespaces/default/resourceclaims", "job", spec={"devices": {"requests": [both]}})
        job = {
            "containers": [{"name": "job", "image": "job"}],
            "resourceClaims": [{"name": "gpus", "resourceClaimName": "job"}],
            "tolerations": [{"operator": "Exists"}],
        }
        cluster.create("/api/v1/namespaces/default/pods", "job", spec=job)
        assert given("default/resourceclaims/job") == ["gpu-0", "gpu-1"]

        # A claim's template is immutable, and an upgrade must get past that.
        install(cluster, "gpu-operator-dra")
        cluster.create(f"{DRA}/deviceclasses", "mig.nvidia.com", spec={})
        deploy(cluster, "gpu-operator", {"dra": {"deviceClassName": "mig.nvidia.com"}}, "--reuse-values")


def test_gke(tmp_path):
    classes = ["system-node-critical", "system-cluster-critical"]
    critical = [{"scopeName": "PriorityClass", "operator": "In", "values": [name]} for name in classes]
    quota = {
        "apiVersion": "apiserver.config.k8s.io/v1",
        "kind": "ResourceQuotaConfiguration",
        "limitedResources": [{"resource": "pods", "matchScopes": critical}],
    }
    admission = {
        "apiVersion": "apiserver.config.k8s.io/v1",
        "kind": "AdmissionConfiguration",
        "plugins": [{"name": "ResourceQuota", "configuration": quota}],
    }
    (tmp_path / "admission.json").write_text(json.dumps(admission))
    with control_plane(tmp_path, ["--admission-control-config-file=admission.json"], ["resourcequota"]) as cluster:
        add_node(cluster, "cpu", {"cloud.google.com/gke-nodepool": "default"})
        pool = {"cloud.google.com/gke-nodepool": "gpus", "cloud.google.com/gke-accelerator": "nvidia-l4"}
        add_node(cluster, "gpu", pool, GPU_TAINT)
        assert "That node's labels suggest platforms/gke.yaml" in refusal(cluster, "other", CHECKED)

        no_quota = IMAGE | {"priorityClassQuota": False}
        assert "Set priorityClassQuota=true" in refusal(cluster, "other", no_quota, values_of("gke"))
        deploy(cluster, "other", no_quota | {"clusterChecks": "never"}, values_of("gke"))
        cluster.until(lambda: b"insufficient quota" in cluster.call("/api/v1/namespaces/other/events"), "a refusal")

        install(cluster, "gke")
        (pod,) = wait_for_pods(cluster, "gpu-health", "gpu")
        assert pod["spec"]["priorityClassName"] == "system-node-critical"

        controller = {"enabled": True, "priorityClassName": "high"}
        refused = refusal(cluster, "gpu-health", {"controller": controller}, "--reuse-values")
        assert "no PriorityClass high, which controller.priorityClassName names" in refused
        deploy(cluster, "gpu-health", {"controller": controller | {"priorityClassName": classes[1]}}, "--reuse-values")
        (deployment,) = cluster.items("/apis/apps/v1/namespaces/gpu-health/deployments")

        def is_admitted():
            """The API server goes by its cache of the quotas."""
            with contextlib.suppress(urllib.error.HTTPError):
                cluster.create("/api/v1/namespaces/gpu-health/pods", "a", spec=deployment["spec"]["template"]["spec"])
            return cluster.has("/api/v1/namespaces/gpu-health/pods/a")

        cluster.until(is_admitted, "the controller's pod")


def test_eks(tmp_path):
    kind = "node.kubernetes.io/instance-type"
    maker = "karpenter.k8s.aws/instance-gpu-manufacturer"
    with control_plane(tmp_path) as cluster:
        for name, labels in {
            "cpu": {kind: "m7i.large"},
            "amd": {kind: "g4ad.xlarge", maker: "amd"},
            "al2023": {kind: "p99.48xlarge"} | PRESENT,
            "bottlerocket": {kind: "g6e.12xlarge"},
            "karpenter": {kind: "g99.xlarge", maker: "nvidia"},
        }.items():
            add_node(cluster, name, labels, GPU_TAINT if name != "cpu" else (), providerID=f"aws:///zone/{name}")
        assert "That node's labels suggest platforms/eks.yaml" in refusal(cluster, "other", CHECKED)

        install(cluster, "eks")
        wait_for_pods(cluster, "gpu-health", "al2023", "bottlerocket", "karpenter")
