"""A file that lives only in memory. conda's Python is built for an old C library, and so has no `os.memfd_create`."""

import ctypes
import os
from typing import BinaryIO

_MFD_CLOEXEC = 1


def memory_file(name: str) -> BinaryIO:
    descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return open(descriptor, "w+b")
