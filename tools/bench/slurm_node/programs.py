"""Makes programs, such as `sinfo`, that hand their arguments to a function in this process and print its answer."""

import contextlib
import select
import socket
import socketserver
import sys
import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

_PROGRAM = """\
#!{python} -IS
import _socket, sys
connection = _socket.socket(_socket.AF_UNIX)
connection.connect({address!r})
connection.sendall("\\0".join([{name!r}, *sys.argv[1:]]).encode() + b"\\n")
status, _, output = b"".join(iter(lambda: connection.recv(1 << 20), b"")).partition(b"\\n")
sys.stdout.buffer.write(output)
sys.exit(int(status))
"""


class Refused(Exception):
    """Makes the program print this message and exit with 1."""


class Call(NamedTuple):
    """One run of a program."""

    arguments: list[str]
    connection: socket.socket

    def lives_for(self, seconds: float) -> bool:
        """Waits for this time, and returns True. Returns False at once if the program is killed meanwhile."""
        return not select.select([self.connection], [], [], seconds)[0]


class Programs:
    """Writes one program into the folder for each function, and answers the programs until `close` is called."""

    def __init__(
        self, folder: Path, functions: Mapping[str, Callable[[Call], str]], on_error: Callable[[Exception], None]
    ) -> None:
        class Handler(socketserver.StreamRequestHandler):
            def handle(self) -> None:
                if not (request := self.rfile.readline().decode()).endswith("\n"):
                    return  # The program was killed.
                name, *arguments = request[:-1].split("\0")
                try:
                    answer = f"0\n{functions[name](Call(arguments, self.connection))}"
                except Refused as refusal:
                    answer = f"1\n{refusal}\n"
                except Exception as error:
                    answer = "1\n"
                    on_error(error)
                with contextlib.suppress(OSError):
                    self.wfile.write(answer.encode())

        folder.mkdir()
        address = str(folder / "socket")
        for name in functions:
            (folder / name).write_text(_PROGRAM.format(python=sys.executable, address=address, name=name))
            (folder / name).chmod(0o755)
        self._server = socketserver.ThreadingUnixStreamServer(address, Handler)
        threading.Thread(target=self._server.serve_forever, args=[0.1], daemon=True).start()

    def close(self) -> None:
        self._server.shutdown()
        self._server.server_close()
