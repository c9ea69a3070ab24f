"""Basic auth. bcrypt is slow on purpose, so wrong passwords must not be able to keep a right one waiting."""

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

_MAX_REMEMBERED = 1024  # wrong logins
_BCRYPT_READS = 72  # bytes of a password
_PENALTY = 5.0  # seconds for which a wrong answer is held back while others wait


class _Attempt(NamedTuple):
    user: bytes
    password: bytes
    digest: bytes
    verdict: asyncio.Future[bool]


class Logins:
    def __init__(self, hashes: Mapping[str, str]) -> None:
        self._hashes = {user.encode(): hashed.encode() for user, hashed in hashes.items()}
        self._secret = os.urandom(32)  # for the digests by which logins are remembered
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
        password = password[:_BCRYPT_READS]
        digest = hmac.digest(self._secret, user + b":" + password, "sha256")
        if (known := self._remembered(user, digest)) is not None:
            return known
        attempt = _Attempt(user, password, digest, asyncio.get_running_loop().create_future())
        still_there = [each for each in self._waiting.get(client, ()) if not each.verdict.done()]
        self._waiting[client] = [*still_there, attempt]
        if not self._hasher or self._hasher.done():
            self._hasher = asyncio.create_task(self._hash_all())
        if not (right := await attempt.verdict) and self._waiting:
            await asyncio.sleep(_PENALTY)  # or the guesser would be back at the head of the queue at once
        return right

    async def _hash_all(self) -> None:
        """One at a time, which is all the CPU that we take. Addresses take turns, each with its newest attempt."""
        while self._waiting:
            client = next(iter(self._waiting))
            *rest, (user, password, digest, verdict) = self._waiting.pop(client)
            if rest:
                self._waiting[client] = rest
            right = self._remembered(user, digest)
            if right is None and not verdict.done():
                try:
                    right = await in_background(functools.partial(self._verify, user, password, digest))
                except OSError:  # no thread to spare, which must not lock Prometheus out
                    right = self._verify(user, password, digest)
                    await asyncio.sleep(0.05)  # the event loop gets a turn between hashes
            if not verdict.done():  # its client may have been dropped
                verdict.set_result(bool(right))

    def _remembered(self, user: bytes, digest: bytes) -> bool | None:
        if hmac.compare_digest(self._right.get(user, b""), digest):
            return True
        return False if digest in self._wrong else None

    def _verify(self, user: bytes, password: bytes, digest: bytes) -> bool:
        # An unknown user costs a hash too, so that the time taken gives no names away.
        hashed = self._hashes.get(user) or next(iter(self._hashes.values()))
        right = b"\0" not in password and bcrypt.checkpw(password, hashed) and user in self._hashes
        if right:
            self._right[user] = digest
        else:
            if len(self._wrong) >= _MAX_REMEMBERED:
                self._wrong.clear()
            self._wrong.add(digest)
        return right
