"""Gets documents from a daemon over HTTP, and defines the flags for the daemon's address, login and certificates."""

from __future__ import annotations

import argparse
import base64
import contextlib
import http.client
import json
import os
import ssl
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple, TypeVar
from urllib.parse import SplitResult, unquote, urlsplit

from gpu_health.client.shape import Shape, WrongShape
from gpu_health.common.errors import BadSetting, CannotTell
from gpu_health.common.files import decode_text
from gpu_health.common.text import printable
from gpu_health.common.threads import run_each
from gpu_health.model.status import Status

T = TypeVar("T")

DEFAULT_PORT = 9723
SHORTEST_WAIT = 0.05
LARGEST_DOCUMENT = 32 * 2**20
# Where Enterprise Linux and Fedora, Debian and Ubuntu, and SUSE keep their CA certificates.
_CA_STORES = ("/etc/pki/tls/certs/ca-bundle.crt", "/etc/ssl/certs/ca-certificates.crt", "/etc/ssl/ca-bundle.pem")
_CREDENTIAL_FLAGS = {
    "ca-file": "The CA that signed the daemon's certificate.",
    "cert-file": "A client certificate to show to the daemon.",
    "key-file": "The client certificate's key, if it is in a separate file.",
    "login-file": "A file with user:password. A password in the URL would show in the process list.",
}


class CredentialFiles(NamedTuple):
    """The paths of the files that are used to verify a daemon and to log in to it."""

    ca: str | None = None
    cert: str | None = None
    key: str | None = None
    login: str | None = None


class Endpoint(NamedTuple):
    """A daemon's address, and the credentials for that daemon."""

    url: SplitResult
    credentials: CredentialFiles = CredentialFiles()


class NoStatus(CannotTell):
    """The error for an address that returned no usable document."""

    def __init__(self, message: str, cause: str, http_status: int | None = None) -> None:
        super().__init__(message)
        self.cause = cause  # the message without the address, for a table row that already names the node
        self.http_status = http_status  # None if no HTTP answer came


def parse_url(text: str) -> SplitResult:
    """Returns the URL of the status document for an address that a user typed.

    Raises ValueError for a bad address. The error does not repeat the text, because the text may contain a password.
    """
    with contextlib.suppress(ValueError):
        url = urlsplit(text if "://" in text else f"http://{text}")
        if url.scheme in ("http", "https") and url.hostname and url.port != 0 and text.isascii() and " " not in text:
            base = url.path.removesuffix("/").removesuffix("/status.json").removesuffix("/metrics")
            return url._replace(path=f"{base}/status.json", query="")
    raise ValueError("expected an address such as http://127.0.0.1:9723")


def _one_url(text: str) -> SplitResult:
    try:
        return parse_url(text)
    except ValueError as error:
        raise BadSetting(f"--url: {error}") from None


def add_flags(parser: argparse.ArgumentParser, many: bool = False) -> None:
    """Adds --url and the credential flags to a parser.

    The parsed address is stored as `url`. With `many`, the flag may be repeated, and its unparsed values are stored as
    `urls`.
    """
    group = parser.add_argument_group("asking a daemon")
    help = "The daemon's address, such as http://127.0.0.1:9723."
    if many:
        group.add_argument("--url", dest="urls", action="append", default=[], metavar="URL",
                           help=f"{help} Repeat the flag to ask several daemons.")  # fmt: skip
    else:
        group.add_argument("--url", type=_one_url, help=help)
    add_credential_flags(group)


def add_credential_flags(group: argparse._ArgumentGroup) -> None:
    for name, help in _CREDENTIAL_FLAGS.items():
        group.add_argument(f"--url.{name}", dest=name.replace("-", "_"), metavar="FILE", help=help)


def credential_files(arguments: argparse.Namespace) -> CredentialFiles:
    """Returns the files that the flags of `add_credential_flags` name."""
    return CredentialFiles(arguments.ca_file, arguments.cert_file, arguments.key_file, arguments.login_file)


def describe(url: SplitResult) -> str:
    """Returns the URL without its user name and password, for use in messages."""
    return printable(f"{url.scheme}://{url.netloc.rpartition('@')[2]}{url.path}")


def read_login(path: str) -> bytes:
    """Returns the first line of a login file, which has the form user:password."""
    try:
        with Path(path).open("rb") as file:
            return decode_text(file.readline(4096)).rstrip("\r\n").encode()
    except OSError as error:
        raise CannotTell(f"--url.login-file: {printable(path)}: {error.strerror}") from None
    except ValueError as error:
        raise CannotTell(f"--url.login-file: {printable(path)}: {error}") from None


def basic_authorization(login: bytes) -> str:
    """Returns the value of the Authorization header for a login of the form user:password."""
    return f"Basic {base64.b64encode(login).decode()}"


def _host_ca_file() -> str | None:
    """Returns the path of the host's CA certificates, or None if OpenSSL finds them by itself.

    The OpenSSL in the release archive does not know where each Linux distribution keeps them.
    """
    defaults = ssl.get_default_verify_paths()
    return None if defaults.cafile or defaults.capath else next(filter(os.path.isfile, _CA_STORES), None)


def tls_context(files: CredentialFiles) -> ssl.SSLContext:
    flag = "ca-file"
    try:
        context = ssl.create_default_context(cafile=files.ca or _host_ca_file())
        flag = "cert-file or --url.key-file"
        if files.cert:
            context.load_cert_chain(files.cert, files.key, lambda: "")
    except OSError as error:
        raise CannotTell(f"--url.{flag}: {error.strerror}") from None
    return context


class Client:
    """An HTTP client for one or many daemons. It reads the login and the certificates only once."""

    def __init__(self, files: CredentialFiles, urls: Iterable[SplitResult]) -> None:
        self._tls = tls_context(files) if any(url.scheme == "https" for url in urls) else None
        self._login = read_login(files.login) if files.login else None

    def _headers(self, url: SplitResult) -> dict[str, str]:
        in_url = f"{unquote(url.username)}:{unquote(url.password or '')}".encode() if url.username else b""
        login = in_url if self._login is None else self._login
        return {"Authorization": basic_authorization(login)} if login else {}

    def _connection(self, url: SplitResult, timeout: float | None) -> http.client.HTTPConnection:
        if url.scheme == "http":
            return http.client.HTTPConnection(url.hostname or "", url.port or 80, timeout=timeout)
        return http.client.HTTPSConnection(url.hostname or "", url.port or 443, timeout=timeout, context=self._tls)

    def get(self, url: SplitResult, shape: Shape[T], socket_timeout: float | None = None) -> T:
        """Returns the JSON document at `url`. Raises NoStatus if there is none, or if it does not match `shape`."""
        where = describe(url)
        try:
            with contextlib.closing(self._connection(url, socket_timeout)) as connection:
                target = f"{url.path}?{url.query}" if url.query else url.path
                connection.request("GET", target, headers=self._headers(url))
                with connection.getresponse() as response:
                    body = response.read(LARGEST_DOCUMENT)
        except ssl.SSLCertVerificationError as error:
            cause = f"{error.verify_message}; see --url.ca-file"
            raise NoStatus(f"{where}: {cause}", cause) from None
        except (OSError, ValueError, http.client.HTTPException) as error:
            cause = printable(getattr(error, "strerror", None) or error)
            raise NoStatus(f"no answer from {where}: {cause}", cause) from None
        if response.status != 200:
            hint = "; see --url.login-file" if response.status == 401 else ""
            cause = f"answers {response.status} {printable(response.reason)}{hint}"
            raise NoStatus(f"{where} {cause}", cause, response.status)
        try:
            return shape.check(json.loads(body))
        except (ValueError, RecursionError):
            cause = str(WrongShape("its answer is not JSON"))
        except WrongShape as error:
            cause = str(error)
        raise NoStatus(f"{where}: {cause}", cause, response.status)


def fetch(endpoint: Endpoint, shape: Shape[T], timeout: float) -> T:
    """Returns one daemon's document within the timeout, or raises CannotTell.

    The request runs on a thread, because a socket timeout does not limit a DNS lookup or an answer that arrives very
    slowly.
    """

    def get(url: SplitResult) -> T:
        return Client(endpoint.credentials, [url]).get(url, shape)

    try:
        document = run_each(get, [endpoint.url], max(timeout, SHORTEST_WAIT))[endpoint.url]
    except OSError as error:
        raise CannotTell(error.strerror) from None
    if document is None:
        raise CannotTell(f"no answer from {describe(endpoint.url)} in time")
    return document


def fetch_status(endpoint: Endpoint, timeout: float) -> Status:
    return fetch(endpoint, Shape(Status), timeout)
