"""The chart with its controller on a real control plane. This plays the kubelets, which that lacks."""

import asyncio
import contextlib
import itertools
import json
import sys
import threading
import time
import urllib.parse
from pathlib import Path

from deploying import CHART, NAME, started
from prometheus_client.parser import text_string_to_metric_families

from daemon_process import Daemon, free_port, get, paths_of
from gpu_health.common.text import iso_time
from gpu_health.simulator.node import SimulatedNode

KEY = "gpu-health-exporter/unavailable"
OURS = {"key": KEY, "value": "auto", "effect": "NoSchedule"}
RECORD = "gpu-health-exporter/record"
ROOM = {"cpu": "64", "memory": "512Gi", "pods": "110", "nvidia.com/gpu": "8"}
NO_KUBELETS = "--disable-admission-plugins=TaintNodesByCondition"  # else each node stays tainted as not ready
UNDECLARED = Path(__file__).with_name("undeclared_simulator.py")


def recorded_answers(folder, gpus):
    """What the real daemon serves for a node that is well, and once its last GPU has had Xid 95."""
    node = SimulatedNode(folder, gpus)
    daemon = Daemon(["gpu_health.simulator", str(folder), *paths_of(node)], folder / "log")

    def answers_once(is_so):
        while not is_so(
            status := json.loads(get(daemon.port, "/status.json")[1]), get(daemon.port, "/history.json")[1]
        ):
            assert daemon.process.poll() is None
            time.sleep(0.1)
        return {
            "/status.json": status | {"demo": False},
            "/history.json": json.loads(get(daemon.port, "/history.json")[1]),
        }

    try:
        daemon.wait_until_ready()
        well = answers_once(lambda status, _: all(gpu["proof"] for gpu in status["gpus"]))
        node.xid(gpus - 1, 95)
        sick = answers_once(lambda status, past: status["gpus"][-1]["state"] == "unavailable" and b'"fault"' in past)
        return {"well": well, "sick": sick}
    finally:
        daemon.kill()


class Replayers:
    """Stands in for many exporters. Each address is `well`, `sick` or `silent`, and a well GPU has just been probed."""

    def __init__(self, answers, port):
        self.states, self._port = {}, port
        self._bodies = {(state, path): _template(each) for state in answers for path, each in answers[state].items()}
        self._loop, self._servers = asyncio.new_event_loop(), []
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()

    def add(self, address):
        self.states[address] = "well"
        serving = self._loop.create_server(lambda: _Replay(self, address), address, self._port)
        self._servers.append(asyncio.run_coroutine_threadsafe(serving, self._loop).result())

    def body(self, address, path):
        template = self._bodies.get((self.states[address], path))
        return template and template.replace(b"NOW", iso_time(time.time()).encode())

    def close(self):
        for server in self._servers:
            self._loop.call_soon_threadsafe(server.close)
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()


def _template(document):
    if "gpus" in document:
        gpus = [gpu | {"probe": gpu["probe"] | {"last_success": "NOW"}} for gpu in document["gpus"]]
        document = document | {"time": "NOW", "gpus": gpus}
    return json.dumps(document).encode()


class _Replay(asyncio.Protocol):
    def __init__(self, replayers, address):
        self._replayers, self._address = replayers, address

    def connection_made(self, transport):
        self._transport = transport

    def data_received(self, request):
        if body := self._replayers.body(self._address, request.split()[1].decode().partition("?")[0]):
            self._transport.write(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body))


class Site(contextlib.ExitStack):
    """One release, in a namespace and on nodes of its own."""

    def __init__(self, cluster, namespace, folder):
        super().__init__()
        self.cluster, self.namespace, self.folder = cluster, namespace, folder
        self.port, self.addresses, self.controllers = free_port(), {}, []
        self.pods = f"/api/v1/namespaces/{namespace}/pods"
        self.selector, self._places = {"site": namespace}, itertools.count()

    def install(self, **controller):
        values = {
            "image": {"repository": "example.com/exporter"},
            "port": self.port,
            "runtimeClassName": "",
            "gpuOperatorLabel": "",
            "nodeSelector": self.selector,
            "controller": {"enabled": True} | controller,
        }
        options = ["--namespace", self.namespace, "--create-namespace", "--values=-"]
        self.cluster.helm("upgrade", "--install", NAME, CHART, *options, input=json.dumps(values))

    def add_node(self, name, labels=(), annotations=(), status=()):
        place = next(self._places)
        self.addresses[name] = f"127.77.{place // 250}.{place % 250 + 1}"
        metadata = {"name": name, "labels": self.selector | dict(labels), "annotations": dict(annotations)}
        self.cluster.call(
            "/api/v1/nodes", "POST", {"metadata": metadata, "status": {"allocatable": ROOM, **dict(status)}}
        )

    def exporter_pods(self):
        found = self.cluster.items(f"{self.pods}?labelSelector=app.kubernetes.io/name={NAME}")
        return [pod for pod in found if "nodeName" in pod["spec"]]

    def run_pod(self, name, address):
        status = {"phase": "Running", "podIP": address, "podIPs": [{"ip": address}]}
        self.cluster.call(f"{self.pods}/{name}/status", "PATCH", {"status": status})

    def run_exporter_pods(self):
        self.until(lambda: len(self.exporter_pods()) == len(self.addresses), "an exporter pod on each node")
        for pod in self.exporter_pods():
            self.run_pod(pod["metadata"]["name"], self.addresses[pod["spec"]["nodeName"]])

    def replay(self, answers):
        replayers = self.enter_context(contextlib.closing(Replayers(answers, self.port)))
        for address in self.addresses.values():
            replayers.add(address)
        return replayers

    def simulate(self, name, gpus=2):
        """A simulated node, and the real daemon on it."""
        node = SimulatedNode(self.folder / name, gpus)
        return node, self.start_exporter(name, node)

    def start_exporter(self, name, node):
        quick = ["--poll.interval=200ms", "--probe.interval=2s", "--probe.settle=300ms"]
        listen = f"--web.listen-address={self.addresses[name]}:{self.port}"
        command = [sys.executable, UNDECLARED, node.folder, *paths_of(node), *quick, listen]
        return self.enter_context(started(command, node.folder / "log"))

    def command(self, *flags):
        """The Deployment's own arguments, with its own account."""
        path = f"/apis/apps/v1/namespaces/{self.namespace}/deployments/{NAME}-controller"
        pod = json.loads(self.cluster.call(path))["spec"]["template"]["spec"]
        config = self.cluster.config_of(self.namespace, pod["serviceAccountName"])
        return [sys.executable, "-m", "gpu_health", *pod["containers"][0]["args"], f"--kubeconfig={config}", *flags]

    def start_controller(self, *flags):
        port, log = free_port(), self.folder / f"controller-{len(self.controllers)}.log"
        command = self.command(f"--web.listen-address=127.0.0.1:{port}", *flags)
        self.controllers.append(controller := self.enter_context(started(command, log, port)))
        controller.until(controller.answers, "the controller")
        return controller

    def until(self, read, what):
        living = [each for each in self.controllers if each.process.returncode is None]
        return (living[-1] if living else self.cluster).until(read, what)

    def node(self, name):
        return json.loads(self.cluster.call(f"/api/v1/nodes/{name}"))

    def nodes(self):
        return self.cluster.items(f"/api/v1/nodes?labelSelector=site={self.namespace}")

    def taints(self, name):
        return self.node(name)["spec"].get("taints", [])

    def set_taints(self, name, taints):
        self.cluster.call(f"/api/v1/nodes/{name}", "PATCH", {"spec": {"taints": taints}})

    def tainted(self):
        return {node["metadata"]["name"] for node in self.nodes() if OURS in node["spec"].get("taints", ())}

    def condition(self, name):
        return condition_of(self.node(name))

    def events(self, name):
        """Those of the controller about that node or pod, in no order."""
        asked = urllib.parse.quote(f"involvedObject.name={name},source=gpu-health-controller")
        return self.cluster.items(f"/api/v1/events?fieldSelector={asked}")

    def reasons(self, name):
        return sorted(event["reason"] for event in self.events(name))


def condition_of(node):
    return next((each for each in node["status"].get("conditions", ()) if each["type"] == "GPUUnavailable"), {})


def metric(controller, name, **labels):
    families = text_string_to_metric_families(get(controller.port, "/metrics")[1].decode())
    samples = (sample for family in families for sample in family.samples)
    return sum(each.value for each in samples if each.name == name and labels.items() <= each.labels.items())
