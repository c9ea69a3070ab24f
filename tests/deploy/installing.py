"""What the tests of the chart on a control plane share: made-up nodes, and installing."""

import json

import pytest
from deploying import CHART, NAME

GROUP = "monitoring.coreos.com"
CLIENT = "nvidia.com/gpu.deploy.client"
CHECKED = {"clusterChecks": "install"}


def define(cluster, kind, group=GROUP):
    """One of an operator's kinds, without its schema."""
    plural = f"{kind.lower()}s"
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    spec = {
        "group": group,
        "scope": "Namespaced",
        "names": {"kind": kind, "plural": plural},
        "versions": [{"name": "v1", "served": True, "storage": True, "schema": schema}],
    }
    cluster.create("/apis/apiextensions.k8s.io/v1/customresourcedefinitions", f"{plural}.{group}", spec=spec)
    cluster.until(lambda: cluster.has(f"/apis/{group}/v1/{plural}"), kind)


def add_node(cluster, name, labels, taints=(), **spec):
    """It offers no GPU, so a pod that asked for one would not be placed."""
    node = {
        "metadata": {"name": name, "labels": labels},
        "spec": {"taints": list(taints), **spec},
        "status": {"allocatable": {"cpu": "4", "memory": "4Gi", "pods": "20"}},
    }
    cluster.call("/api/v1/nodes", "POST", node)


def add_namespace(cluster, name, labels):
    cluster.call("/api/v1/namespaces", "POST", {"metadata": {"name": name, "labels": labels}})


def label(cluster, node, labels):
    cluster.call(f"/api/v1/nodes/{node}", "PATCH", {"metadata": {"labels": labels}})


def deploy(cluster, namespace, values, *options, chart=CHART):
    """Helm's notes, on one line."""
    options = ["--namespace", namespace, "--create-namespace", *options, "--values=-"]
    output = cluster.helm("upgrade", "--install", NAME, chart, *options, input=json.dumps(values))
    return " ".join(output.partition("NOTES:")[2].split())


def refusal(*arguments):
    """Why Helm would not deploy."""
    with pytest.raises(AssertionError) as failure:
        deploy(*arguments)
    return str(failure.value).partition("Error:")[2]


def wait_for_pods(cluster, namespace, *nodes):
    """The exporter's pods, once they are on those nodes and no others."""

    def staying():
        pods = cluster.items(f"/api/v1/namespaces/{namespace}/pods?labelSelector=app.kubernetes.io/name={NAME}")
        return [pod for pod in pods if "deletionTimestamp" not in pod["metadata"]]

    def placed():
        (daemons,) = cluster.items(f"/apis/apps/v1/namespaces/{namespace}/daemonsets")
        wanted = daemons["status"]["desiredNumberScheduled"]
        return wanted == len(nodes) and sorted(pod["spec"].get("nodeName", "") for pod in staying()) == sorted(nodes)

    cluster.until(placed, f"pods on {nodes}")
    return staying()
