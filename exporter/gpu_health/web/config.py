"""Reads the web config file, in the format of the Prometheus exporter toolkit.

An unsupported key is always an error.
"""

from __future__ import annotations

import re
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError, model_validator

from gpu_health.common.errors import BadSetting
from gpu_health.common.text import printable, suggestion
from gpu_health.config.loading import explain
from gpu_health.config.settings import Duration, Switch
from gpu_health.config.yaml_file import read_mapping

_BCRYPT = re.compile(r"\$2[aby]\$(0[4-9]|1[0-6])\$[./A-Za-z0-9]{21}[.Oeu][./A-Za-z0-9]{31}")
_HEADERS = {
    "Content-Security-Policy": None,
    "Strict-Transport-Security": None,
    "X-Content-Type-Options": ("nosniff",),
    "X-Frame-Options": ("deny", "sameorigin"),
    "X-XSS-Protection": None,
}


class _Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            raise ValueError("it must be a section of 'key: value' lines")
        for key in given.keys() - cls.model_fields.keys():
            raise ValueError(f"{key} is not a key of this section{suggestion(key, cls.model_fields)}")
        return {key: value for key, value in given.items() if value not in (None, "")}


def _auth_type(name: str) -> str:
    if name in ("RequestClientCert", "RequireAnyClientCert", "RequireClientCert"):
        raise ValueError(
            f"{name} is not supported, as Python's TLS always verifies certificates; use RequireAndVerifyClientCert"
        )
    if name not in ("NoClientCert", "VerifyClientCertIfGiven", "RequireAndVerifyClientCert"):
        raise ValueError("expected NoClientCert, VerifyClientCertIfGiven or RequireAndVerifyClientCert")
    return name


def _hashes(users: dict[str, Any]) -> dict[str, str]:
    for user, hashed in users.items():
        # The value may be a plain password, so the error does not show it.
        if not (isinstance(hashed, str) and _BCRYPT.fullmatch(hashed)):
            raise ValueError(f"{user} needs a bcrypt hash of cost 4 to 16; make one with `htpasswd -nBC 10 USER`")
    return users


def _headers(given: dict[str, str]) -> dict[str, str]:
    names = {name.lower(): name for name in _HEADERS}
    headers = {}
    for typed, value in given.items():
        if not (name := names.get(typed.lower())):
            raise ValueError(f"the header {typed} can't be set; the allowed headers are {', '.join(_HEADERS)}")
        value, allowed = value.strip(), _HEADERS[name]
        if not (value.isascii() and value.isprintable()) or (allowed and value.lower() not in allowed):
            raise ValueError(f"{name} must be {' or '.join(allowed or ['one line of ASCII'])}")
        headers[name] = value
    return headers


def _no_http2(wanted: bool) -> bool:
    if wanted:
        raise ValueError("HTTP/2 is not supported, only HTTP/1.1; remove the key or set it to false")
    return wanted


class Tls(_Section):
    cert: str = ""
    cert_file: str = ""
    key: str = ""
    key_file: str = ""
    client_ca: str = ""
    client_ca_file: str = ""
    client_auth_type: Annotated[str, AfterValidator(_auth_type)] = "NoClientCert"
    client_allowed_sans: tuple[str, ...] = ()
    min_version: Literal["TLS12", "TLS13"] = "TLS12"
    max_version: Literal["TLS12", "TLS13"] = "TLS13"
    cipher_suites: tuple[str, ...] = ()
    curve_preferences: tuple[Literal["CurveP256", "CurveP384", "CurveP521", "X25519"], ...] = ()
    prefer_server_cipher_suites: Switch = True

    @model_validator(mode="after")
    def _check_consistency(self) -> Tls:
        has_ca, verifies = (
            bool(self.client_ca or self.client_ca_file),
            self.client_auth_type != "NoClientCert",
        )
        rules = (
            (bool(self.cert) != bool(self.cert_file), "give exactly one of cert_file and cert"),
            (bool(self.key) != bool(self.key_file), "give exactly one of key_file and key"),
            (not (self.client_ca and self.client_ca_file), "give only one of client_ca_file and client_ca"),
            (
                verifies or not has_ca,
                "a client CA would be ignored without client_auth_type: RequireAndVerifyClientCert",
            ),
            (has_ca or not verifies, "client_auth_type needs a client_ca_file"),
            (verifies or not self.client_allowed_sans, "client_allowed_sans needs client_auth_type"),
            (self.min_version <= self.max_version, "min_version is above max_version"),
            (len(self.curve_preferences) <= 1, "curve_preferences may list only one curve"),
        )
        for holds, problem in rules:
            if not holds:
                raise ValueError(problem)
        return self


class Http(_Section):
    http2: Annotated[Switch, AfterValidator(_no_http2)] = False
    headers: Annotated[dict[str, str], AfterValidator(_headers)] = {}


class RateLimit(_Section):
    interval: Duration = 0
    burst: Annotated[int, Field(ge=0)] = 1


class WebConfig(_Section):
    tls_server_config: Tls | None = None
    http_server_config: Http = Http()
    basic_auth_users: Annotated[dict[str, Any], AfterValidator(_hashes)] = {}
    rate_limit: RateLimit = RateLimit()


def read(path: Path) -> WebConfig:
    try:
        return WebConfig.model_validate({key: value for key, value in read_mapping(path).items() if value != {}})
    except ValidationError as errors:
        first = errors.errors()[0]
        where = printable(".".join(map(str, first["loc"])))
        secret = first["loc"][:1] == ("basic_auth_users",) and first["type"] != "value_error"
        problem = "expected lines of 'user: hash'" if secret else explain(first)
        raise BadSetting(": ".join(filter(None, [str(path), where, problem]))) from None
