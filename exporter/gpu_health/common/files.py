"""Decodes text files, reads small files such as those of procfs, and makes files that live only in memory."""

import ctypes
import os
from typing import BinaryIO, Literal

NOT_UTF8 = "it is not UTF-8 text (it may be UTF-16 or Latin-1); save the file as UTF-8"
_MFD_CLOEXEC = 1


def decode_text(data: bytes, errors: Literal["strict", "replace"] = "strict") -> str:
    """Decodes UTF-8, with or without a BOM. Raises ValueError, with the line's number, for any other encoding.

    With `errors="replace"`, a bad byte becomes U+FFFD. Use this for a file that must work even if its comments are in
    another encoding.
    """
    if errors == "strict" and b"\0" in data:  # UTF-16 without a BOM would otherwise pass for UTF-8
        raise ValueError(f"line {len(data[: data.index(0) + 1].splitlines())}: {NOT_UTF8}")
    try:
        return data.decode("utf-8", errors).removeprefix("\ufeff")
    except UnicodeDecodeError as error:
        line = len(data[: error.end].splitlines())
        raise ValueError(f"line {line}: {NOT_UTF8}") from None


def memory_file(name: str) -> BinaryIO:
    """Makes a file in memory. conda's Python is built for an old C library, and so has no `os.memfd_create`."""
    descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return open(descriptor, "w+b")


def read_text(path: str | os.PathLike[str], most: int = 65536) -> str:
    """Returns up to `most` bytes of a file as text, or an empty string on any error. Never waits, even for a pipe."""
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    except (OSError, ValueError):
        return ""
    try:
        return decode_text(os.read(descriptor, most), errors="replace")
    except OSError:
        return ""
    finally:
        os.close(descriptor)
