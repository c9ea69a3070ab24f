"""Stand-ins for a daemon of another release. Each gives one fixed answer."""

import contextlib
import http.server
import json
import socketserver
import threading

from gpu_health.state.folder import StateFolder
from gpu_health.state.socket_client import ACCEPTED


def older_status(document):
    """Returns the document without `fit`, which release 0.2.0 did not have."""
    return {key: value for key, value in document.items() if key != "fit"}


@contextlib.contextmanager
def _serving(server):
    with server:
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        try:
            yield server
        finally:
            server.shutdown()


@contextlib.contextmanager
def http_daemon(answer, http_status=200):
    """Gives the address of a server on loopback that answers every GET with these bytes, or with this JSON."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(http_status)
            self.end_headers()
            self.wfile.write(answer if isinstance(answer, bytes) else json.dumps(answer).encode())

    with _serving(http.server.HTTPServer(("127.0.0.1", 0), Handler)) as server:
        yield f"http://127.0.0.1:{server.server_port}"


@contextlib.contextmanager
def socket_daemon(state_path, answer):
    """Owns the state folder, and gives this answer to every probe request on its socket."""

    class Handler(socketserver.StreamRequestHandler):
        def handle(self):
            self.rfile.readline()
            self.wfile.write(ACCEPTED + json.dumps(answer).encode() + b"\n")

    folder = StateFolder(state_path)
    assert folder.claim()
    try:
        with folder.socket_path() as path, _serving(socketserver.UnixStreamServer(path, Handler)):
            yield
    finally:
        folder.release()
