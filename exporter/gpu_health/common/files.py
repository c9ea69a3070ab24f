"""Reading the small files of procfs and sysfs.

A file that lives only in memory. conda's Python is built for an old C library, and so has no `os.memfd_create`.
"""

import ctypes
import os
from typing import BinaryIO

_MFD_CLOEXEC = 1


def memory_file(name: str) -> BinaryIO:
    descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return open(descriptor, "w+b")


def read_text(path: str | os.PathLike[str], most: int = 65536) -> str:
    """Empty if it can't be read. It never waits, whatever kind of file that is."""
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    except (OSError, ValueError):
        return ""
    try:
        return os.read(descriptor, most).decode(errors="replace")
    except OSError:
        return ""
    finally:
        os.close(descriptor)
