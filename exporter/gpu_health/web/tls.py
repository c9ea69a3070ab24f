"""Makes the server's TLS context from the web config."""

from __future__ import annotations

import contextlib
import re
import ssl
from collections.abc import Iterator
from pathlib import Path

from gpu_health.common.errors import BadSetting
from gpu_health.common.files import decode_text, memory_file
from gpu_health.common.text import printable
from gpu_health.config.yaml_file import read_small_file
from gpu_health.web.config import Tls

_VERSIONS = {"TLS12": ssl.TLSVersion.TLSv1_2, "TLS13": ssl.TLSVersion.TLSv1_3}
_CURVES = {"CurveP256": "prime256v1", "CurveP384": "secp384r1", "CurveP521": "secp521r1", "X25519": "X25519"}
_VERIFY = {"VerifyClientCertIfGiven": ssl.CERT_OPTIONAL, "RequireAndVerifyClientCert": ssl.CERT_REQUIRED}
_TLS13_SUITES = ("TLS_AES_128_GCM_SHA256", "TLS_AES_256_GCM_SHA384", "TLS_CHACHA20_POLY1305_SHA256")
_GO_SUITE = re.compile(
    r"TLS_ECDHE_(RSA|ECDSA)_WITH_(?:AES_(128|256)_(GCM_SHA\d+|CBC_SHA)|(CHACHA20_POLY1305)(?:_SHA256)?)"
)


def files(tls: Tls, folder: Path) -> list[Path]:
    return [folder / name for name in (tls.cert_file, tls.key_file, tls.client_ca_file) if name]


def _openssl_name(suite: str) -> str:
    if not (match := _GO_SUITE.fullmatch(suite)):
        raise ValueError(f"cipher_suites: {printable(suite)} is not supported; use ECDHE suites with AES or ChaCha20")
    signature, bits, mode, chacha = match.groups()
    return f"ECDHE-{signature}-{chacha or f'AES{bits}_' + mode.removeprefix('CBC_')}".replace("_", "-")


@contextlib.contextmanager
def _in_memory(data: bytes) -> Iterator[str]:
    """Yields the path of a file in memory that holds the data.

    OpenSSL needs a path, and a key that is written in the config must not be copied to a disk.
    """
    with memory_file("pem") as file:
        file.write(data)
        file.flush()
        yield f"/proc/self/fd/{file.fileno()}"


def _no_password() -> str:
    raise ValueError("the key is encrypted; give one without a passphrase")


def context(tls: Tls, config_file: Path) -> ssl.SSLContext:
    def pem(inline: str, name: str) -> bytes:
        """Returns the PEM text, from the config or from the named file, without its non-ASCII characters.

        Only comments outside the BEGIN and END lines can have such characters, so nothing is lost.
        """
        text = inline or decode_text(read_small_file(config_file.parent / name), errors="replace")
        return text.encode("ascii", "ignore")

    tls_context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls_context.minimum_version, tls_context.maximum_version = _VERSIONS[tls.min_version], _VERSIONS[tls.max_version]
    tls_context.options |= ssl.OP_NO_RENEGOTIATION
    if not tls.prefer_server_cipher_suites:
        tls_context.options &= ~ssl.OP_CIPHER_SERVER_PREFERENCE
    step = f"{tls.cert_file or 'cert'} and {tls.key_file or 'key'} are not a PEM certificate and its key"
    try:
        with _in_memory(pem(tls.cert, tls.cert_file)) as cert, _in_memory(pem(tls.key, tls.key_file)) as key:
            tls_context.load_cert_chain(cert, key, _no_password)
        if tls.client_auth_type in _VERIFY:
            step = f"{tls.client_ca_file or 'client_ca'} holds no PEM certificate"
            tls_context.verify_mode = _VERIFY[tls.client_auth_type]
            tls_context.load_verify_locations(cadata=pem(tls.client_ca, tls.client_ca_file).decode())
        step = "this OpenSSL does not support the given cipher_suites or curve_preferences"
        # As in Go, the cipher suites of TLS 1.3 are always enabled.
        if suites := [_openssl_name(each) for each in tls.cipher_suites if each not in _TLS13_SUITES]:
            tls_context.set_ciphers(":".join(suites))
        elif tls.cipher_suites:
            tls_context.minimum_version = ssl.TLSVersion.TLSv1_3
        for curve in tls.curve_preferences:
            tls_context.set_ecdh_curve(_CURVES[curve])
    except OSError as error:
        raise BadSetting(
            f"{config_file}: tls_server_config: {step} ({getattr(error, 'reason', None) or 'unreadable'})"
        ) from None
    except ValueError as error:
        raise BadSetting(f"{config_file}: tls_server_config: {error}") from None
    return tls_context
