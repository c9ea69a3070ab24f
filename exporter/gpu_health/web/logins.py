"""Basic auth. bcrypt is slow on purpose, so wrong passwords must not be able to keep a right one waiting."""

from __future__ import annotations

import asyncio
import base64
import hmac
import os
import weakref
from collections.abc import Mapping

import bcrypt

from gpu_health.threads import in_background

_MOST_REMEMBERED = 1024  # wrong logins
_BCRYPT_READS = 72  # bytes of a password


class Logins:
    def __init__(self, hashes: Mapping[str, str]) -> None:
        self._hashes = {user.encode(): hashed.encode() for user, hashed in hashes.items()}
        self._secret = os.urandom(32)  # passwords are remembered only as keyed digests
        self._right: dict[bytes, bytes] = {}
        self._wrong: set[bytes] = set()
        self._hashing = asyncio.Lock()
        self._turns: weakref.WeakValueDictionary[str, asyncio.Lock] = weakref.WeakValueDictionary()
        self._running: asyncio.Future[bool] | None = None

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
        # Each address has one place in the queue, however many connections it opens.
        turn = self._turns.setdefault(client, asyncio.Lock())
        async with turn, self._hashing:
            if (known := self._remembered(user, digest)) is not None:
                return known
            if self._running:  # its client was dropped, but one hash at a time is all the CPU that we take
                await asyncio.wait([self._running])
            self._running = in_background(lambda: self._verify(user, password, digest))
            return await asyncio.shield(self._running)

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
            if len(self._wrong) >= _MOST_REMEMBERED:
                self._wrong.clear()
            self._wrong.add(digest)
        return right
