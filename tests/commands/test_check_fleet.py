"""`check` on many nodes."""

import argparse
import contextlib
import http.server
import json
import socket
import subprocess
import sys
import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st

import status_documents
from gpu_health.client import remote
from gpu_health.client import targets as check_targets
from gpu_health.common import host_list
from gpu_health.common.errors import BadSetting
from programs import need
from rig import environment, run
from whole_documents import whole


def targets(*flags):
    parser = argparse.ArgumentParser()
    remote.add_flags(parser, many=True)
    check_targets.add_flags(parser)
    urls = [target.url for target in check_targets.targets(parser.parse_args(flags))]
    return [remote.describe(url).removesuffix("/status.json") for url in urls]


@pytest.mark.parametrize("text", ["a", "gpu[08-11,3],login1", "r[1-2]n[01-02]", "n[9-11]", "n[098-101]", "a b,c"])
def test_host_lists_expand_as_in_slurm(text, tmp_path):
    (tmp_path / "slurm.conf").write_text("ClusterName=test\nSlurmctldHost=localhost\n")
    command = [need("scontrol"), "show", "hostnames", text]
    slurm = subprocess.check_output(command, env={"SLURM_CONF": str(tmp_path / "slurm.conf")}, text=True)
    assert list(host_list.expand(text)) == slurm.split()


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--nodes=a,A --nodes=a:9723,b:1", "http://a:9723 http://b:1"),
        ("--nodes=[::1],[::1]:2,10.0.0.[1-2]", "http://[::1]:9723 http://[::1]:2 http://10.0.0.1:9723 http://10.0.0.2:9723"),
        ("--nodes=a,b:1,http://c/metrics --url.ca-file=ca", "https://a:9723 https://b:1 http://c"),
        ("--nodes=n[1-2] --nodes.url=https://proxy/{}/", "https://proxy/n1 https://proxy/n2"),
        ("--url=n[1-2] --url=c", "http://n1:9723 http://n2:9723 http://c"),
        ("--url=https://me:secret@n[1,3].site:1", "https://n1.site:1 https://n3.site:1"),
    ],
)  # fmt: skip
def test_addresses(flags, expected):
    assert targets(*flags.split()) == expected.split()


@pytest.mark.parametrize(
    "saved",
    [
        b"n1\nn2\nn3",
        b"n[1-3]\n",
        b"\xef\xbb\xbfn1\r\n\r\n n2 \r\nn3,\r\n\x1a",
        "# Salle \xe9t\xe9\rn1, n2 # new\rn3\r".encode(),
        b'"n1"\n"n2"\n"n3"\n',
        b"n1 slots=8\nn2 slots=8 max_slots=8\nn3\nn1\n",
        b"Hostname\nn1\nn2\nHostname\nn3\n",
        b"sep=;\nGPU nodes;;\n;;\nRack;Node name;Note\nA;n1;\nA;n2;new, untested\nB;n3;\n",
        b'rack,node\nA,"n[1,2]"\nB,n[3,3]\n',
        b"node,gpus\nn[1-3],24\nTotal,24\n",
        b"rack\thost\n\tn1\nA\tn[2-3]\n",
        b"PARTITION  NODES  STATE NODELIST\ngpu*  2  idle  n[1,3]\ngpu*  1   mix  n2\n",
    ],
)
def test_files_as_people_save_them(saved, tmp_path):
    (tmp_path / "nodes").write_bytes(saved)
    assert sorted(targets(f"--nodes.file={tmp_path}/nodes")) == [f"http://n{number}:9723" for number in (1, 2, 3)]


@pytest.mark.parametrize(
    ("saved", "complaint"),
    [
        (b"# nothing yet\n", "the list names no node"),
        ("n1\r\n".encode("utf-16"), "line 1: it is not UTF-8"),
        (b"n1\nn2 rack4\n", "line 2: it has several words"),
        (b"n1,8\n", "line 1: expected a node's name, host:port or a URL, not '8'"),
        (b"rack,node\nA,n1\nB,\n", "line 3: column 2 names no node"),
        (b"n1\nn[3-1]\n", "line 2: expected rising numbers"),
        (b"n1\nnode\nn2\n", "line 1: is it a node or a title"),
        (b'node,note\nn1,"two\nlines"\n', "line 2: a quote is not closed"),
        (b"n[1-3\n", "line 1: expected a node's name"),
        (b"me:secret@n1\n", "not 'n1'"),
        (b"n[1-999999999999]", "limit of 20000"),
        (b"a[1-9999]b[1-9999]", "limit of 20000"),
        (b"a[1-15000]\nb[1-15000]", "limit of 20000"),
        pytest.param(b"n1\n" * 400_000, "limit of 1 MiB", id="large"),
        pytest.param(b"n" * 1_000_000, "limit of 65536", id="long line"),
    ],
)
def test_files_that_are_refused(saved, complaint, tmp_path):
    (tmp_path / "nodes").write_bytes(saved)
    with pytest.raises(BadSetting, match=f"^--nodes.file: .*{complaint}"):
        targets(f"--nodes.file={tmp_path}/nodes")


@given(st.lists(st.sampled_from([*'[]-,; \t\n"#:0\0\xe9', "node", "n1", "12"])).map("".join))
def test_any_file_gives_plain_names_or_a_complaint(text):
    with contextlib.suppress(ValueError):
        for number, entries in host_list.in_file(text.encode()):
            assert 1 <= number <= text.count("\n") + 1
            assert not any(not name or "\n" in name for name in host_list.expand(entries))


@pytest.mark.parametrize(
    "flags", ["--nodes=", "--nodes=n[", "--nodes.file=/nonexistent", "--nodes.url=http://x --nodes=a", "--nodes.url={}"]
)
def test_bad_flag(flags):
    done = run("check", *flags.split())
    assert (done.returncode, len(done.stderr.splitlines())) == (2, 1)
    assert flags.partition("=")[0] in done.stderr


@pytest.fixture
def serve():
    """serve(name=document) gives an address under which each is a node. None never answers."""
    documents, ending = {}, threading.Event()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            if (document := documents[self.path.split("/")[1]]) is None:
                ending.wait()
                return
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps(document).encode())

    class Server(http.server.ThreadingHTTPServer):
        request_queue_size = 128

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        yield lambda **more: documents.update(more) or f"127.0.0.1:{server.server_port}"
        ending.set()
        server.shutdown()


def document(state, reason=None):
    gpu = status_documents.gpu(0, state=state, conditions=[reason] if reason else []) | {"available": True, "fit": True}
    return whole(status_documents.status(gpu) | {"driver": {"up": True}})


@pytest.mark.slow
def test_a_row_for_each_node_with_problems_first(make_node):
    healthy, sick = make_node(1), make_node(2)
    sick.set(1, mode="prohibited")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        ports = [healthy.start().port, closed.getsockname()[1], sick.start().port]
        well, gone, bad = names = [f"127.0.0.1:{port}" for port in ports]
        done = run("check", *(f"--url=http://me:secret@{name}" for name in names))
    assert done.returncode == 1
    assert [" ".join(line.split()) for line in done.stdout.splitlines()] == [
        f"3 nodes: 1 failed ({bad}), 1 unreachable ({gone}), 1 ok",
        "",
        "NODE STATE GPUS PROBLEMS",
        f"{bad} unavailable 1 unavailable, 1 ready (demo) GPU 1: compute_prohibited",
        f"{gone} unreachable - Connection refused",
        f"{well} ready 1 ready (demo) -",
    ]


@pytest.mark.parametrize(
    ("flags", "status", "rows"),
    [
        ("--nodes=n10", 0, "n10 ready"),
        ("--nodes=n10,n9,hot", 0, "hot degraded, n9 ready, n10 ready"),
        ("--nodes=n9,other,hot --fail-on=degraded", 1, "hot degraded, other unreachable, n9 ready"),
        ("--nodes=n9,starting,other", 3, "other unreachable, starting unknown, n9 ready"),
        ("--nodes=n9,other --fail-on=unknown", 1, "other unreachable, n9 ready"),
        ("--nodes=n9,short", 1, "short unavailable, n9 ready"),
        ("--nodes=n9 --gpus=5", 3, "n9 unknown"),
    ],
)
def test_exit_status_and_json(serve, flags, status, rows):
    ready = document("ready")
    address = serve(
        n9=ready,
        n10=ready,
        hot=document("degraded", "thermal_slowdown"),
        starting=ready | {"ready": False, "fit": None},
        short=whole(ready | {"fit": False, "conditions": [status_documents.condition("gpu_missing")]}),
        other={"gpus": 8},
    )
    done = run("check", f"--nodes.url={address}/{{}}", "--format=json", *flags.split())
    nodes = json.loads(done.stdout)["nodes"]
    assert (done.returncode, ", ".join(f"{node['node']} {node['state']}" for node in nodes)) == (status, rows)
    assert all(node["problems"] for node in nodes if node["state"] != "ready")


def test_silent_nodes_leave_time_and_descriptors_for_the_rest(serve):
    address = serve(**{f"n{number}": None for number in range(1, 41)}, last=document("ready"))
    check = [sys.executable, "-m", "gpu_health", "check", "--nodes.file=-", f"--nodes.url={address}/{{}}"]
    command = ["sh", "-c", 'ulimit -n 64 && exec "$@"', "-", *check, "--nodes.timeout=2s"]
    done = subprocess.run(command, input="n[1-40]\nlast\n", env=environment(), capture_output=True, text=True)
    assert done.returncode == 3
    assert done.stdout.startswith("41 nodes: 40 unreachable (n1, n2, n3, n4 and 36 more), 1 ok\n")
    assert done.stdout.count("no answer within 2s") == 40
