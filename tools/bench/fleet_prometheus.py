"""Runs a real Prometheus on loopback, and fills it through its remote-write receiver."""

import contextlib
import json
import signal
import struct
import subprocess
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Iterable, Mapping
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from tests.support.daemon_process import PATIENCE, free_port, get, until

REQUEST_BYTES = 4 * 2**20


class Series(NamedTuple):
    """One series to store, which has a sample at each of the given times."""

    labels: Mapping[str, str]  # including __name__
    value: float | None  # None means that each sample's value is its own time.
    times: range  # Unix seconds


class Prometheus:
    def __init__(self, program: str, folder: Path) -> None:
        self.port = free_port()
        address = f"127.0.0.1:{self.port}"
        self.url = f"http://{address}"
        self._config = folder / "prometheus.yml"
        self._config.write_text("{}")
        flags = {
            "config.file": self._config,
            "log.level": "error",
            "storage.tsdb.path": folder / "data",
            # Prometheus accepts samples that are up to half a block old. With long blocks, each series can be sent
            # whole.
            "storage.tsdb.min-block-duration": "1d",
            "storage.tsdb.max-block-duration": "1d",
            "web.listen-address": address,
        }
        arguments = [f"--{name}={value}" for name, value in flags.items()]
        self._process = subprocess.Popen([program, *arguments, "--web.enable-remote-write-receiver"])

    def __enter__(self) -> "Prometheus":
        return self

    def __exit__(self, *_: object) -> None:
        self._process.kill()
        self._process.wait()

    def wait(self) -> None:
        def is_ready() -> bool:
            with contextlib.suppress(ConnectionError):
                return get(self.port, "/-/ready")[0] == 200
            return False

        until(is_ready, "Prometheus", every=0.2)

    def configure(self, config: Mapping[str, object]) -> None:
        self._config.write_text(json.dumps(config))
        self._process.send_signal(signal.SIGHUP)

    def api(self, path: str, **form: object) -> Any:
        return json.loads(self._request(path, urllib.parse.urlencode(form).encode() or None, {}))["data"]

    def write(self, series: Iterable[Series]) -> int:
        """Stores the series, and returns the number of samples."""
        samples, batch = 0, bytearray()
        for each in series:
            samples += len(each.times)
            labels = b"".join(_label(*pair) for pair in sorted(each.labels.items()) if pair[1])
            batch += _field(1, labels + _samples(each.value, each.times))
            if len(batch) > REQUEST_BYTES:
                self._send(batch)
                batch.clear()
        if batch:
            self._send(batch)
        return samples

    def _send(self, message: bytearray) -> None:
        # A Snappy block may consist of one uncompressed literal, so no Snappy library is needed.
        block = _varint(len(message)) + struct.pack("<BI", 63 << 2, len(message) - 1) + message
        self._request("write", block, {"Content-Type": "application/x-protobuf", "Content-Encoding": "snappy"})

    def _request(self, path: str, body: bytes | None, headers: dict[str, str]) -> bytes:
        request = urllib.request.Request(f"{self.url}/api/v1/{path}", body, headers)
        try:
            with urllib.request.urlopen(request, timeout=PATIENCE) as response:
                return bytes(response.read())
        except urllib.error.HTTPError as error:
            raise SystemExit(f"Prometheus refused {path}: {error.read().decode()}") from None


# These functions encode the protobuf of remote write 1.0. Labels and sample lists are cached, because most are the same
# on every node.


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + _varint(number >> 7)


def _field(number: int, content: bytes) -> bytes:
    return bytes([number << 3 | 2]) + _varint(len(content)) + content


@cache
def _label(name: str, value: str) -> bytes:
    return _field(1, _field(1, name.encode()) + _field(2, value.encode()))


@cache
def _samples(value: float | None, times: range) -> bytes:
    return b"".join(
        _field(2, struct.pack("<BdB", 1 << 3 | 1, at if value is None else value, 2 << 3) + _varint(at * 1000))
        for at in times
    )
