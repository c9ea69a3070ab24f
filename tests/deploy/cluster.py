"""A real Kubernetes control plane on loopback. It has no kubelet: pods are placed, but never run."""

import contextlib
import json
import os
import secrets
import ssl
import urllib.request

from deploying import run, started

from daemon_process import free_port
from programs import need
from servers import PATIENCE


class Cluster:
    def __init__(self, folder, port):
        self.url = f"https://127.0.0.1:{port}"
        self.token = secrets.token_hex()
        self.authority = folder / "apiserver.crt"
        self.folder = folder
        self.config = self._kubeconfig("admin", self.token)
        self.until = None  # the controller's Server.until, once it runs
        self.api = None  # the API server, as a Server
        self.start_api = None  # starts it again once it has ended

    def _kubeconfig(self, name, token):
        cluster = {"server": self.url, "certificate-authority": str(self.authority)}
        config = {
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        path = self.folder / f"{name}.kubeconfig"
        path.touch(0o600)
        path.write_text(json.dumps(config))
        return path

    def config_of(self, namespace, account):
        """A kubeconfig with a service account's rights, and no more."""
        answer = self.call(f"/api/v1/namespaces/{namespace}/serviceaccounts/{account}/token", "POST", {"spec": {}})
        return self._kubeconfig(f"{namespace}-{account}", json.loads(answer)["status"]["token"])

    def call(self, path, method="GET", body=None):
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        headers = {"Authorization": f"Bearer {self.token}", "Content-Type": kind}
        request = urllib.request.Request(self.url + path, body and json.dumps(body).encode(), headers, method=method)
        context = ssl.create_default_context(cafile=self.authority)
        with urllib.request.urlopen(request, timeout=PATIENCE, context=context) as response:
            return response.read()

    def has(self, path):
        with contextlib.suppress(OSError):
            return bool(self.call(path))
        return False

    def items(self, path):
        return json.loads(self.call(path))["items"]

    def create(self, path, name, **fields):
        self.call(path, "POST", {"metadata": {"name": name}} | fields)

    def helm(self, *arguments, **options):
        # HELM_KUBE* would win over the file, and point at a cluster that someone cares for.
        environment = {name: value for name, value in os.environ.items() if not name.startswith("HELM_")}
        return run(need("helm"), f"--kubeconfig={self.config}", *arguments, env=environment, **options)


@contextlib.contextmanager
def control_plane(folder, api_flags=(), controllers=(), places_pods=True):
    port = free_port()
    store, peer = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
    cluster = Cluster(folder, port)
    run(need("openssl"), "genrsa", "-out", folder / "accounts.key", "2048")
    (folder / "tokens.csv").write_text(f"{cluster.token},admin,1,system:masters\n")
    etcd = [
        f"--listen-client-urls={store}",
        f"--advertise-client-urls={store}",
        f"--listen-peer-urls={peer}",
        "--unsafe-no-fsync",
    ]
    api = [
        f"--etcd-servers={store}",
        f"--secure-port={port}",
        "--bind-address=127.0.0.1",
        "--advertise-address=127.0.0.1",
        "--endpoint-reconciler-type=none",
        "--allow-privileged",
        "--authorization-mode=RBAC",
        "--cert-dir=.",
        "--token-auth-file=tokens.csv",
        "--service-cluster-ip-range=10.0.0.0/24",
        "--service-account-issuer=test",
        "--service-account-key-file=accounts.key",
        "--service-account-signing-key-file=accounts.key",
        *api_flags,
    ]
    client = [f"--kubeconfig={cluster.config}", "--leader-elect=false", "--secure-port=0"]
    client += ["--kube-api-qps=500", "--kube-api-burst=500"]
    with contextlib.ExitStack() as stack:

        def start(program, *flags):
            command = [need(program), *flags]
            return stack.enter_context(started(command, folder / f"{program}.log", cwd=folder))

        def start_api():
            cluster.api = start("kube-apiserver", *api)
            cluster.api.until(lambda: cluster.has("/readyz"), "the API server")

        start("etcd", *etcd)
        start_api()
        if places_pods:
            start("kube-scheduler", *client)
        wanted = ",".join([*["daemonset"] * places_pods, "serviceaccount", *controllers])
        cluster.until = start("kube-controller-manager", *client, f"--controllers={wanted}").until
        cluster.start_api = start_api
        yield cluster
