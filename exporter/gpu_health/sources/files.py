"""Reading the small files of procfs and sysfs."""

import os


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
