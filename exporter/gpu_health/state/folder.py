"""Manages the state folder, through which commands reach the daemon: its lock, its files and its socket."""

from __future__ import annotations

import contextlib
import fcntl
import os
import stat
import struct
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from gpu_health.common.locks import open_lock_file

# A process that has not claimed the folder can announce that it has the driver open or holds a CUDA context. To do so,
# it locks one byte of the folder itself. Each case has a range of bytes, and the process's pid is the place in it.
Holding = Literal["driver", "context"]
_PIDS = 2**22  # Linux has no larger pid.
_FIRST_BYTE: dict[Holding, int] = {"driver": 0, "context": _PIDS}
_FLOCK = struct.Struct("hhqqi4x")  # struct flock: type, whence, start, length, pid
_LARGEST_FILE = 65536
# The file systems in memory that can hold a spare folder. Only root may write to the first.
_IN_MEMORY = ("/run", "/dev/shm")


def _without_following(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NONBLOCK | os.O_NOFOLLOW)


def _is_locked(descriptor: int) -> bool:
    """Returns whether the file has a write lock. Only a user who may write to the file can take such a lock."""
    try:
        fcntl.lockf(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        return True
    return False


def read_with_lock(path: Path, largest: int = _LARGEST_FILE) -> tuple[bytes, bool]:
    """Returns a small file's content, and whether its writer still holds the lock. Raises OSError or ValueError."""
    with open(path, "rb", opener=_without_following) as file:
        if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
            raise ValueError("it is not a plain file")
        return file.read(largest), _is_locked(file.fileno())


class StateFolder:
    """The state folder. One daemon at a time claims it, and other processes use it without a claim."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.state_file = path / "state.json"
        self._lock_file = path / "daemon.lock"
        spare_name = f"gpu-health-spare-{zlib.crc32(os.fsencode(os.path.realpath(path))):08x}"
        self._spare_paths = [Path(place, spare_name) for place in _IN_MEMORY]
        self.problem = ""  # why the folder could not be claimed
        self.contested = False  # whether another daemon holds the folder's lock
        self.lock: int | None = None  # the lock file's descriptor, while this process has claimed the folder

    @property
    def claimed(self) -> bool:
        return self.lock is not None

    def claim(self) -> bool:
        """Tries to lock the folder, and returns whether this process now holds the lock.

        Only the process that holds the lock may write the state file.
        """
        if self.lock is not None:
            return True
        descriptor = None
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            descriptor = open_lock_file(self._lock_file)
            fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            self.contested = descriptor is not None and isinstance(error, BlockingIOError | PermissionError)
            reason = "it is not a folder" if isinstance(error, FileExistsError) else error.strerror
            self.problem = f"{self.path}: {'another daemon uses it' if self.contested else reason}"
            if descriptor is not None:
                os.close(descriptor)
            return False
        self.lock = descriptor
        self.share(descriptor)
        return True

    def is_intact(self) -> bool:
        """Returns whether the lock file that this process holds is still in the folder, where commands look for it."""
        with contextlib.suppress(OSError):
            return self.lock is not None and os.path.samestat(os.fstat(self.lock), self._lock_file.stat())
        return False

    def release(self) -> None:
        if self.lock is not None:
            os.close(self.lock)
        self.lock, self.problem = None, f"{self.path}: the folder was removed or emptied"

    def owner(self) -> int:
        """Returns the uid that owns the folder, which is usually the daemon's user. Returns 0 on an error."""
        with contextlib.suppress(OSError):
            return self.path.stat().st_uid
        return 0

    def spares(self) -> list[Path]:
        """Returns the folders in memory that hold the pauses which this folder could not take. Usually there are none.

        Any user can make a folder in /dev/shm, so one counts only if root or this folder's owner alone controls it.
        """
        found = []
        for path in self._spare_paths:
            with contextlib.suppress(OSError):
                seen = path.lstat()
                if stat.S_ISDIR(seen.st_mode) and seen.st_uid in (0, self.owner()) and not seen.st_mode & 0o022:
                    found.append(path)
        return found

    def make_spare(self) -> Path | None:
        """Returns a spare folder that this process may write to, or None if it can have none."""
        for path in self._spare_paths if os.geteuid() in (0, self.owner()) else ():
            with contextlib.suppress(OSError):
                path.mkdir(0o700)
                descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
                try:
                    os.fchmod(descriptor, 0o755)  # Every user's commands must see the pauses, whatever the umask is.
                    os.fchown(descriptor, self.owner(), -1)
                finally:
                    os.close(descriptor)
            if path in self.spares() and os.access(path, os.W_OK, effective_ids=True):
                return path
        return None

    def share(self, file: int | str) -> None:
        """Sets the file's owner and mode, so that only users who may write to the folder can read or write the file."""
        with contextlib.suppress(OSError):
            folder = self.path.stat()
            os.chmod(file, 0o600)
            with contextlib.suppress(PermissionError):
                os.chown(file, folder.st_uid if os.geteuid() == 0 else -1, folder.st_gid)
            writers = folder.st_mode & (0o022 if os.stat(file).st_gid == folder.st_gid else 0o002)
            os.chmod(file, 0o600 | writers | writers << 1)

    def has_daemon(self) -> bool:
        try:
            with open(self._lock_file, "rb", opener=_without_following) as file:
                return _is_locked(file.fileno())
        except FileNotFoundError:
            return False

    @contextlib.contextmanager
    def announce(self, holding: Holding) -> Iterator[None]:
        """Shows other processes, during the `with` block, that this process holds the driver or a CUDA context.

        This is for processes that `pause` can't contact, such as `check` or a second daemon. The lock needs no
        permission to write, so it is a hint where to look, and proves nothing.
        """
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(OSError):
                if not self.claimed:
                    descriptor = stack.enter_context(self._opened(os.O_RDONLY))
                    byte = _FIRST_BYTE[holding] + os.getpid()
                    fcntl.fcntl(descriptor, fcntl.F_OFD_SETLK, _FLOCK.pack(fcntl.F_RDLCK, 0, byte, 1, 0))
            yield

    def is_announced(self, holding: Holding, pid: int | None = None) -> bool:
        """Says whether the process with this pid has announced that, or without a pid, whether any process has."""
        first, length = _FIRST_BYTE[holding] + (pid or 0), _PIDS if pid is None else 1
        with contextlib.suppress(OSError), self._opened(os.O_RDONLY) as descriptor:
            found = fcntl.fcntl(descriptor, fcntl.F_OFD_GETLK, _FLOCK.pack(fcntl.F_WRLCK, 0, first, length, 0))
            return bool(_FLOCK.unpack(found)[0] != fcntl.F_UNLCK)
        return False

    @contextlib.contextmanager
    def _opened(self, flags: int) -> Iterator[int]:
        descriptor = os.open(self.path, flags | os.O_DIRECTORY)
        try:
            yield descriptor
        finally:
            os.close(descriptor)

    @contextlib.contextmanager
    def socket_path(self) -> Iterator[str]:
        """Yields a short path to the daemon's socket, because a socket's path may have only 107 bytes."""
        with self._opened(os.O_PATH) as descriptor:
            yield f"/proc/self/fd/{descriptor}/control.sock"

    def write(self, path: Path, data: bytes) -> None:
        os.close(self.write_and_lock(path, data))

    def write_and_lock(self, path: Path, data: bytes) -> int:
        """Replaces the file atomically, and returns a descriptor that holds a lock on the new file.

        Root may call this in another user's folder, so symbolic links are not followed.
        """
        draft = path.with_name(f".{path.name}.draft")
        draft.unlink(missing_ok=True)
        descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        try:
            # Unlike a lock from lockf, this lock stays when the same process opens and closes the file again.
            fcntl.fcntl(descriptor, fcntl.F_OFD_SETLK, _FLOCK.pack(fcntl.F_WRLCK, 0, 0, 0, 0))
            os.fchmod(descriptor, 0o644)  # The daemon's user must be able to read the file, whatever the umask is.
            while data:
                data = data[os.write(descriptor, data) :]
            os.fsync(descriptor)
            draft.replace(path)
        except OSError:
            os.close(descriptor)
            draft.unlink(missing_ok=True)
            raise
        return descriptor
