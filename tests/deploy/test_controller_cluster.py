"""The controller on a real API server and scheduler, with the chart's own arguments and RBAC."""

import itertools
import json
import re
import signal
import sys
import time

import pytest
from cluster import control_plane
from controlled import NO_KUBELETS, OURS, RECORD, UNDECLARED, Site, condition_of, metric, recorded_answers
from deploying import NAME, run

from daemon_process import paths_of
from qualifying import record

pytestmark = pytest.mark.heavy

INTERVAL = 0.5
QUICK = [f"--exporters.interval={INTERVAL}s", "--exporters.silence=3s"]
TAINTING = {"taint": {"enabled": True}}
ADMINS = {"key": "example.com/maintenance", "value": "fans", "effect": "PreferNoSchedule"}
NVIDIAS = [{"key": "nvidia.com/gpu", "operator": "Exists", "effect": "NoSchedule"}]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    # As on GKE, where each GPU pod is given a toleration for nvidia.com/gpu.
    flags = ["--enable-admission-plugins=ExtendedResourceToleration", NO_KUBELETS]
    with control_plane(tmp_path_factory.mktemp("cluster"), flags) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def answers(tmp_path_factory):
    return recorded_answers(tmp_path_factory.mktemp("recorded"), gpus=2)


@pytest.fixture
def site(cluster, tmp_path, request):
    with Site(cluster, request.node.name[5:45].replace("_", "-").strip("-"), tmp_path) as site:
        yield site
    for node in site.nodes():
        cluster.call(f"/api/v1/nodes/{node['metadata']['name']}", "DELETE")
    assert [each.log for each in site.controllers if "Traceback" in each.log.read_text()] == []


def replayed(site, answers, count, **values):
    """Returns the nodes' names, and a function that sets their exporters' state."""
    names = [f"{site.namespace}-{place}" for place in range(count)]
    site.install(**values)
    for name in names:
        site.add_node(name)
    replayers = site.replay(answers)
    site.run_exporter_pods()
    return names, lambda state, *names: replayers.states.update({site.addresses[name]: state for name in names})


def wait_for(site, reason, *names):
    site.until(lambda: all(site.condition(name).get("reason") == reason for name in names), f"{reason} on {names}")


def add_pod(site, name, **spec):
    container = {"name": "job", "image": "job", "resources": {"limits": {"nvidia.com/gpu": "1"}}}
    site.until(lambda: site.cluster.has(f"/api/v1/namespaces/{site.namespace}/serviceaccounts/default"), "an account")
    site.cluster.create(site.pods, name, spec={"containers": [container], "nodeSelector": site.selector, **spec})
    return pod(site, name)["metadata"]["uid"]


def pod(site, name):
    return json.loads(site.cluster.call(f"{site.pods}/{name}"))


def add_refused_pod(site):
    """Returns its name. The scheduler may hear of a taint later than we do."""
    names = (f"new-{place}" for place in itertools.count())

    def try_one():
        add_pod(site, name := next(names))
        answer = site.until(lambda: pod(site, name)["status"].get("conditions"), "the scheduler")[0]
        if answer["status"] == "False":
            assert "taint" in answer["message"]
            return name
        site.cluster.call(f"{site.pods}/{name}", "DELETE", {"gracePeriodSeconds": 0})
        return None

    return site.until(try_one, "a pod to be refused")


def is_quiet(site):
    """Whether no controller writes for several rounds, and no Event waits for one that is slow."""
    living = [each for each in site.controllers if each.process.poll() is None]
    before = [metric(each, "gpu_controller_api_writes_total") for each in living]
    time.sleep(6 * INTERVAL)
    if any('"outbox"' in node["metadata"].get("annotations", {}).get(RECORD, "") for node in site.nodes()):
        return False
    return before == [metric(each, "gpu_controller_api_writes_total") for each in living]


def clean_up(site):
    flags = ["--clean-up", f"--namespace={site.namespace}", f"--kubeconfig={site.cluster.config}"]
    return run(sys.executable, "-m", "gpu_health", "kubernetes", *flags)


def kill(server):
    server.process.kill()
    server.process.wait()


def test_a_fault_keeps_a_pod_off_and_the_repair_lets_it_on(site):
    site.install(**TAINTING)
    site.add_node("real")
    site.set_taints("real", [ADMINS])
    node, _ = site.simulate("real")
    site.run_exporter_pods()
    for slot, name in enumerate(["neighbour", "victim"]):
        uid = add_pod(site, name, nodeName="real")
        node.process(40001 + slot, "python", f"0::/kubepods/burstable/pod{uid}/{'a' * 64}")
        node.run(slot, 40001 + slot, 2000)
    site.start_controller(*QUICK)
    wait_for(site, "GPUsAreUsable", "real")

    node.set(1, processes=[])  # the fault ends the process before anyone looks
    node.xid(1, 95)
    site.until(lambda: site.taints("real") == [ADMINS, OURS], "the taint")
    wait_for(site, "XidFault", "real")
    assert site.condition("real")["status"] == "True"
    assert site.condition("real")["message"] == f"GPU 1: xid_fault ({node.gpus[1]['uuid']})."
    new = add_refused_pod(site)
    site.until(lambda: site.reasons("victim"), "the pod's Event")

    node.reload_driver()
    site.until(lambda: pod(site, new)["spec"].get("nodeName") == "real", "the new pod's place")
    assert site.taints("real") == [ADMINS]
    site.until(lambda: is_quiet(site), "quiet")
    assert site.reasons("real") == ["GPUFault", "GPUFaultEnded", "GPUTaintLifted", "GPUTainted"]
    assert (site.reasons("victim"), site.reasons("neighbour")) == (["GPUFault"], [])
    assert "deletionTimestamp" not in pod(site, "victim")["metadata"]


def test_clear_a_passed_qualify_and_a_reboot_each_let_a_busy_node_back(site):
    site.install(**TAINTING)
    site.add_node("busy")
    node, daemon = site.simulate("busy")
    node.state = node.folder / "state"
    node.process(40001, "python")
    node.run(0, 40001, 2000)
    site.run_exporter_pods()
    site.start_controller(*QUICK)
    wait_for(site, "GPUsAreUsable", "busy")

    def reboot():
        kill(daemon)
        node.reboot()
        site.start_exporter("busy", node)

    def clear():
        run(sys.executable, UNDECLARED, node.folder, "clear", f"--state.dir={node.state}")

    for reason, fail, repair in [
        ("XidFault", lambda: node.xid(1, 95), clear),
        ("QualifyFailed", lambda: record(node, 1, "failed", cause="memory"), lambda: record(node, 1, "passed")),
        ("XidFault", lambda: node.xid(1, 119), reboot),
    ]:
        fail()
        wait_for(site, reason, "busy")
        site.until(site.tainted, "the taint")
        repair()
        site.until(lambda: not site.tainted(), f"the end of the taint for {reason}")


def test_an_exclusive_gpu_waits_for_an_admins_probe(site):
    site.install(**TAINTING)
    site.add_node("exclusive")
    node, _ = site.simulate("exclusive", gpus=1)
    node.set(0, mode="prohibited")
    site.run_exporter_pods()
    site.start_controller(*QUICK)
    site.until(site.tainted, "the taint")

    node.set(0, mode="exclusive_process")
    wait_for(site, "NeedsAdmin", "exclusive")
    assert "can't be probed (exclusive)" in site.condition("exclusive")["message"]
    time.sleep(1)  # times are in whole seconds
    run(sys.executable, UNDECLARED, node.folder, "probe", "--reserved", *paths_of(node))
    site.until(lambda: not site.tainted(), "the taint's end")


def test_a_fault_on_every_node_stops_at_the_limit(site, answers):
    names, make = replayed(site, answers, 30, replicas=3, **TAINTING)
    replicas = [site.start_controller("--exporters.interval=2s") for _ in range(3)]
    site.until(lambda: all(metric(each, "gpu_controller_taint_limit") == 3 for each in replicas), "the count")

    def all_are_judged():
        assert len(site.tainted()) <= 3
        return sum("limit is reached" in condition_of(node).get("message", "") for node in site.nodes())

    make("sick", *names)
    site.until(lambda: all_are_judged() == 27 and is_quiet(site), "every node's verdict")
    first = site.tainted()
    assert len(first) == 3
    withheld = {"name": "gpu_controller_node_taint", "state": "withheld"}
    site.until(lambda: all(metric(each, **withheld) == 27 for each in replicas), "each replica's count")
    for name in names:
        # A claim that lost its race frees a place, for a node that has been told of the limit.
        told = [reason for reason in site.reasons(name) if name not in first or reason != "GPUTaintLimit"]
        assert told == ["GPUFault", "GPUTainted" if name in first else "GPUTaintLimit"]

    make("well", *first)
    site.until(lambda: all_are_judged() == 24 and len(site.tainted() - first) == 3, "the next three")


def test_a_stalled_replicas_claim_counts_until_it_is_void(site, answers):
    (first, second), make = replayed(site, answers, 2, **TAINTING)
    site.start_controller(*QUICK)
    wait_for(site, "GPUsAreUsable", first, second)
    site.until(lambda: is_quiet(site), "quiet")
    claim = {"data": {first: site.node(first)["metadata"]["resourceVersion"]}}
    site.cluster.call(f"/api/v1/namespaces/{site.namespace}/configmaps/{NAME}-taints", "PATCH", claim)

    make("sick", second)
    site.until(lambda: "GPUTaintLimit" in site.reasons(second), "the limit")
    site.set_taints(first, [ADMINS])  # now no write against the claimed version can succeed
    site.until(lambda: site.tainted() == {second}, "the taint")


def test_silence_neither_taints_nor_lifts_and_an_admin_decides(site, answers):
    (sick, silent), make = replayed(site, answers, 2, taint={"enabled": True, "limit": "100%"})
    make("sick", sick)
    make("silent", silent)
    site.start_controller(*QUICK, "--exporters.timeout=1s")
    site.until(site.tainted, "the taint")
    make("silent", sick)
    wait_for(site, "ExporterUnreachable", sick, silent)
    assert site.tainted() == {sick}

    make("sick", sick)
    wait_for(site, "XidFault", sick)
    site.set_taints(sick, [])
    site.until(lambda: "GPUTaintOverruled" in site.reasons(sick) and is_quiet(site), "the admin's word to stand")
    assert site.taints(sick) == []


def test_a_repairing_pod_gets_on_and_a_waiting_one_does_not(site, answers):
    (name,), make = replayed(site, answers, 1, **TAINTING)
    labels = {"app": "driver"}
    spec = {"containers": [{"name": "a", "image": "a"}], "nodeSelector": site.selector, "tolerations": NVIDIAS}
    daemons = {"selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}, "spec": spec}}
    site.cluster.create(
        f"/apis/apps/v1/namespaces/{site.namespace}/daemonsets", "nvidia-driver-daemonset", spec=daemons
    )

    def drivers():
        found = site.cluster.items(f"{site.pods}?labelSelector=app=driver")
        return [each["metadata"]["name"] for each in found if "nodeName" in each["spec"]]

    (old,) = site.until(drivers, "the driver's pod")
    make("sick", name)
    site.start_controller(*QUICK)
    site.until(lambda: site.tainted() and is_quiet(site), "the taint")
    waiting = add_refused_pod(site)
    site.cluster.call(f"{site.pods}/{old}", "DELETE", {"gracePeriodSeconds": 0})
    site.until(lambda: drivers() and site.tainted() and is_quiet(site), "a new pod, and the taint again")
    assert site.reasons(name) == ["GPUFault", "GPUTaintSuspended", "GPUTainted", "GPUTainted"]
    assert ("nodeName" in pod(site, waiting)["spec"], site.node(name)["spec"]) == (False, {"taints": [OURS]})

    spec["containers"][0]["resources"] = {"requests": {"cpu": "1000"}}  # so its pod stays Pending
    labels["app"] = "too-large"
    site.cluster.create(f"/apis/apps/v1/namespaces/{site.namespace}/daemonsets", "nvidia-too-large", spec=daemons)
    site.until(lambda: "has cordoned" in site.condition(name)["message"] and is_quiet(site), "the cordon to stay")
    assert ("nodeName" in pod(site, waiting)["spec"], site.node(name)["spec"]) == (False, {"unschedulable": True})
    kill(site.controllers[0])
    clean_up(site)
    assert site.node(name)["spec"] == {}


def test_a_pod_that_poses_as_an_exporter_is_not_believed(site, answers):
    (sick, well), make = replayed(site, answers, 2, taint={"enabled": True, "limit": "100%"})
    make("sick", sick)
    container = {"name": "a", "image": "a", "ports": [{"name": "metrics", "containerPort": site.port}]}
    site.add_node("bare", labels={"site": "none"})
    for node in (well, "bare"):
        metadata = {"name": f"on-{node}", "labels": {"app.kubernetes.io/name": NAME}}
        site.cluster.call(
            site.pods, "POST", {"metadata": metadata, "spec": {"nodeName": node, "containers": [container]}}
        )
        site.run_pod(f"on-{node}", site.addresses[sick])
    site.start_controller(*QUICK)
    site.until(lambda: site.tainted() and is_quiet(site), "the taint")
    assert (site.tainted(), site.condition("bare")) == ({sick}, {})


def test_a_dry_run_writes_nothing_and_feels_the_limit(site, answers):
    names, make = replayed(site, answers, 2, dryRun=True, **TAINTING)
    make("sick", *names)
    before = site.nodes()
    controller = site.start_controller(*QUICK)
    site.until(lambda: metric(controller, "gpu_controller_node_taint") == 2 and is_quiet(site), "both verdicts")
    steps = re.findall(r"msg=(GPU\w+) .*dry_run=true", controller.log.read_text())
    assert sorted(steps) == ["GPUFault", "GPUFault", "GPUTaintLimit", "GPUTainted"]
    assert (site.nodes(), metric(controller, "gpu_controller_failing_nodes")) == (before, 0)


def test_turning_it_off_and_uninstalling_leave_nothing(site, answers):
    (name,), make = replayed(site, answers, 1, **TAINTING)
    site.set_taints(name, [ADMINS])
    make("sick", name)
    for values, taints in [(TAINTING, [ADMINS, OURS]), ({}, [ADMINS]), (TAINTING, [ADMINS, OURS])]:
        site.install(**values)
        controller = site.start_controller(*QUICK)
        site.until(lambda: site.taints(name) == taints and is_quiet(site), f"the taints {taints}")  # noqa: B023
        kill(controller)

    site.cluster.helm("uninstall", NAME, "--namespace", site.namespace)
    assert clean_up(site) == f"{name}: cleaned\n"
    node = site.node(name)
    assert (node["spec"]["taints"], condition_of(node)) == ([ADMINS], {})
    assert RECORD not in node["metadata"].get("annotations", {})


def test_without_the_right_to_taint_it_keeps_the_condition(site, answers):
    (name,), make = replayed(site, answers, 1)
    make("sick", name)
    controller = site.start_controller(*QUICK, "--taint")
    wait_for(site, "XidFault", name)
    site.until(lambda: metric(controller, "gpu_controller_failing_nodes") and site.reasons(name), "the refusal")
    assert (site.taints(name), "forbidden" in controller.log.read_text()) == ([], True)


def test_only_the_controller_has_rights_and_only_these(site):
    def may(account, verb, resource, namespace=""):
        resource, _, part = resource.partition("/")
        asked = {"verb": verb, "resource": resource, "subresource": part, "namespace": namespace}
        spec = {"user": f"system:serviceaccount:{site.namespace}:{account}", "resourceAttributes": asked}
        answer = site.cluster.call("/apis/authorization.k8s.io/v1/subjectaccessreviews", "POST", {"spec": spec})
        return json.loads(answer)["status"]["allowed"]

    site.install()
    controller = f"{NAME}-controller"
    site.until(lambda: may(controller, "patch", "nodes/status"), "the rights")
    refused = [("patch", "nodes"), ("delete", "nodes"), ("delete", "pods"), ("create", "pods/eviction")]
    refused += [("get", "secrets"), ("patch", "configmaps")]
    assert [each for each in refused if may(controller, *each, site.namespace)] == []
    assert not may("default", "get", "nodes")


def test_it_takes_up_its_accounts_next_token(site, answers):
    """The client library reads a pod's token as it reads a tokenFile. A token ends with what it is bound to."""
    (name,), make = replayed(site, answers, 1, **TAINTING)
    api, token, config = f"/api/v1/namespaces/{site.namespace}", site.folder / "token", site.folder / "config"

    def issue(anchor):
        site.cluster.create(f"{api}/secrets", anchor)
        asked = {"spec": {"boundObjectRef": {"apiVersion": "v1", "kind": "Secret", "name": anchor}}}
        answer = site.cluster.call(f"{api}/serviceaccounts/{NAME}-controller/token", "POST", asked)
        token.write_text(json.loads(answer)["status"]["token"])

    def is_refused():
        answer = site.cluster.call("/apis/authentication.k8s.io/v1/tokenreviews", "POST", {"spec": {"token": first}})
        return not json.loads(answer)["status"].get("authenticated")

    issue("first")
    first, users = token.read_text(), [{"name": "test", "user": {"tokenFile": str(token)}}]
    config.write_text(json.dumps(json.loads(site.cluster.config.read_text()) | {"users": users}))
    site.start_controller(*QUICK, f"--kubeconfig={config}")
    wait_for(site, "GPUsAreUsable", name)
    issue("second")
    site.cluster.call(f"{api}/secrets/first", "DELETE")
    site.until(is_refused, "the first token's end")
    make("sick", name)
    site.until(site.tainted, "the taint")


# It comes last, since the scheduler and the DaemonSet controller may take a minute to find the API server again.
def test_nothing_is_lost_over_a_restart_or_an_outage(site, answers):
    (first, second), make = replayed(site, answers, 2, taint={"enabled": True, "limit": "100%"})
    controller = site.start_controller(*QUICK)
    make("sick", first)
    site.until(lambda: site.tainted() and is_quiet(site), "the taint")
    kill(controller)
    controller = site.start_controller(*QUICK)
    assert is_quiet(site)
    assert metric(controller, "gpu_controller_api_writes_total") == 0

    kill(site.cluster.api)
    make("well", first)
    make("sick", second)
    site.until(lambda: metric(controller, "gpu_controller_failing_nodes") == 2, "failed writes")
    assert metric(controller, "gpu_controller_api_up") == 0
    site.cluster.start_api()
    site.until(lambda: site.tainted() == {second} and is_quiet(site), "the changes")
    site.until(lambda: metric(controller, "gpu_controller_api_up"), "the watches")
    assert site.reasons(first) == ["GPUFault", "GPUFaultEnded", "GPUTaintLifted", "GPUTainted"]
    assert site.reasons(second) == ["GPUFault", "GPUTainted"]
    controller.process.send_signal(signal.SIGTERM)
    assert controller.process.wait(10) == 0
