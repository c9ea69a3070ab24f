"""Which DaemonSets the taint would keep off a node, and which pod speaks for it."""

import pytest
from controller_world import ADMINS, OWN_TAINT
from lightkube.resources import apps_v1

from gpu_health.kubernetes import api, objects
from gpu_health.kubernetes.objects import DaemonSet, Node, Pod, Taint

OPERATORS = [{"key": "nvidia.com/gpu", "operator": "Exists", "effect": "NoSchedule"}]


def affinity(*terms):
    return {
        "affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}}
    }


def label(operator, *values, key="cores"):
    return {"matchExpressions": [{"key": key, "operator": operator, "values": values}]}


@pytest.mark.parametrize(
    ("spec", "taints", "is_kept_off"),
    [
        ({"tolerations": OPERATORS}, [Taint("nvidia.com/gpu", "present", "NoSchedule")], True),
        ({"tolerations": [{"operator": "Exists"}]}, [], False),  # GKE's installer
        ({"tolerations": [{"key": OWN_TAINT.key, "operator": "Exists"}]}, [], False),
        ({"tolerations": [{"key": OWN_TAINT.key, "value": "auto"}]}, [], False),
        ({"tolerations": [{"key": OWN_TAINT.key}]}, [], True),
        ({"tolerations": [{"operator": "Exists", "effect": "NoExecute"}]}, [], True),
        ({}, [ADMINS], False),
        ({}, [Taint("node.kubernetes.io/unschedulable", "", "NoSchedule"), Taint("a", "", "PreferNoSchedule")], True),
        ({"nodeSelector": {"cores": "8"}}, [], True),
        ({"nodeSelector": {"cores": "paused"}}, [], False),
        (affinity(label("In", "4"), label("Gt", "4")), [], True),
        (affinity(label("Lt", "8"), label("NotIn", "8"), label("DoesNotExist"), {}), [], False),
        (affinity(label("NotIn", "8", key="absent")), [], True),
        (affinity(label("Exists")) | {"nodeSelector": {"absent": ""}}, [], False),
        (affinity({"matchFields": [{"key": "metadata.name", "operator": "In", "values": ["n"]}]}), [], True),
    ],
)
def test_kept_off(spec, taints, is_kept_off):
    about = {"namespace": "ns", "name": "driver", "uid": "u", "resourceVersion": "1"}
    whole = {"metadata": about, "spec": {"selector": {}, "template": {"spec": {"containers": [], **spec}}}}
    daemons = api.convert_daemon_set(apps_v1.DaemonSet.from_dict(whole))
    node = Node("n", "u", 1, {"cores": "8"}, (*taints, OWN_TAINT))
    assert bool(objects.blocked_by(OWN_TAINT, node, [daemons])) == is_kept_off


def test_the_daemon_sets_oldest_living_pod_speaks_for_a_node():
    def pod(name, created, owner="ours", is_ending=False):
        return Pod("ns", name, name, 1, "n", created, owner, None, is_ending)

    pods = [pod("stranger", 0, "other"), pod("ending", 1, is_ending=True), pod("real", 2), pod("newcomer", 3)]
    assert objects.exporters_by_node(pods, DaemonSet("ns", "exporters", "ours", 1)) == {"n": pods[2]}
    assert objects.exporters_by_node(pods, None) == {}
