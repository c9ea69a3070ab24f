"""Copies the kernel log into the results, in the form that `dmesg` prints."""

from __future__ import annotations

import ctypes
import os
import re

from tools.realcard.session import Session

_READ_ALL, _SIZE_OF_THE_BUFFER = 3, 10  # two actions of syslog(2), neither of which clears the log
_SMALLEST_BUFFER = 2**20
_MOST_SHOWN = 5


def _read_from_kernel() -> bytes:
    """Reads the log by a system call, because containers often have neither `dmesg` nor /dev/kmsg."""
    libc = ctypes.CDLL(None, use_errno=True)
    # As text, with a time on each line, the log is larger than the kernel's buffer.
    buffer = ctypes.create_string_buffer(max(_SMALLEST_BUFFER, 2 * libc.klogctl(_SIZE_OF_THE_BUFFER, None, 0)))
    if (length := libc.klogctl(_READ_ALL, buffer, len(buffer))) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return buffer.raw[:length]


def keep(session: Session) -> list[str]:
    """Updates the copy of the log. Returns lines for the summary: the driver's new messages, or the read error."""
    results, node = session.results, session.simulated_node
    try:
        text = ((node / "kmsg").read_bytes() if node else _read_from_kernel()).decode(errors="replace")
    except OSError as error:
        text = f"The kernel's log can't be read: {error.strerror}.\n"
        new_lines = [] if text == results.kernel_log else [text.strip()]
    else:
        known = set((text if results.kernel_log is None else results.kernel_log).splitlines())
        new_lines = [
            f"kernel: {line}" for line in text.splitlines() if line not in known and re.search("NVRM|nvidia", line)
        ]
    results.kernel_log = text
    return new_lines[:_MOST_SHOWN]
