"""Checks HTTP basic authentication.

bcrypt is slow on purpose, so wrong passwords must not be able to delay a client that has the right password.
"""

from __future__ import annotations

import asyncio
import base64
import functools
import hmac
import os
from collections.abc import Mapping
from typing import NamedTuple

import bcrypt

from gpu_health.common.threads import in_background

_MAX_REMEMBERED = 1024  # the most wrong logins that are remembered
_MAX_PASSWORD_BYTES = 72  # bcrypt uses only this many bytes of a password.
_PENALTY = 5.0  # the seconds by which a refusal is delayed while other logins are waiting


class _Attempt(NamedTuple):
    user: bytes
    password: bytes
    digest: bytes
    verdict: asyncio.Future[bool]


class Logins:
    def __init__(self, hashes: Mapping[str, str]) -> None:
        self._hashes = {user.encode(): hashed.encode() for user, hashed in hashes.items()}
        self._secret = os.urandom(32)  # the key for the digests under which logins are remembered
        self._right: dict[bytes, bytes] = {}
        self._wrong: set[bytes] = set()
        self._waiting: dict[str, list[_Attempt]] = {}  # by client address
        self._hasher: asyncio.Task[None] | None = None

    async def accepts(self, authorization: bytes, client: str) -> bool:
        scheme, _, encoded = authorization.partition(b" ")
        try:
            user, colon, password = base64.b64decode(encoded.strip(), validate=True).partition(b":")
        except ValueError:
            return False
        if scheme.lower() != b"basic" or not colon:
            return False
        password = password[:_MAX_PASSWORD_BYTES]
        digest = hmac.digest(self._secret, user + b":" + password, "sha256")
        if (known := self._remembered(user, digest)) is not None:
            return known
        attempt = _Attempt(user, password, digest, asyncio.get_running_loop().create_future())
        unanswered = [each for each in self._waiting.get(client, ()) if not each.verdict.done()]
        self._waiting[client] = [*unanswered, attempt]
        if not self._hasher or self._hasher.done():
            self._hasher = asyncio.create_task(self._hash_all())
        if not (right := await attempt.verdict) and self._waiting:
            # The newest attempt of an address is checked first. Without this delay, a client that guesses passwords
            # could always be ahead of a real client at the same address.
            await asyncio.sleep(_PENALTY)
        return right

    async def _hash_all(self) -> None:
        """Checks the waiting logins one at a time, so that hashing uses at most one CPU core.

        Client addresses take turns, and the newest attempt of each address goes first.
        """
        while self._waiting:
            client = next(iter(self._waiting))
            *rest, (user, password, digest, verdict) = self._waiting.pop(client)
            if rest:
                self._waiting[client] = rest
            right = self._remembered(user, digest)
            if right is None and not verdict.done():
                try:
                    right = await in_background(functools.partial(self._verify, user, password, digest))
                except OSError:
                    # No thread can be started. Hash on the event loop, so that Prometheus can still log in.
                    right = self._verify(user, password, digest)
                    await asyncio.sleep(0.05)  # Let other tasks run between hashes.
            if not verdict.done():  # The client's connection may have been closed.
                verdict.set_result(bool(right))

    def _remembered(self, user: bytes, digest: bytes) -> bool | None:
        if hmac.compare_digest(self._right.get(user, b""), digest):
            return True
        return False if digest in self._wrong else None

    def _verify(self, user: bytes, password: bytes, digest: bytes) -> bool:
        # A password is hashed for an unknown user too, so that the response time does not reveal which users exist.
        hashed = self._hashes.get(user) or next(iter(self._hashes.values()))
        right = b"\0" not in password and bcrypt.checkpw(password, hashed) and user in self._hashes
        if right:
            self._right[user] = digest
        else:
            if len(self._wrong) >= _MAX_REMEMBERED:
                self._wrong.clear()
            self._wrong.add(digest)
        return right
