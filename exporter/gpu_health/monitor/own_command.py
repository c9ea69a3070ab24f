"""How root runs this program. sudo has a PATH of its own, without a virtual environment or an unpacked archive."""

import os
import shlex
import shutil
import sys

from gpu_health.control.state_folder import StateFolder

_NAME = "gpu-health-exporter"
_SUDOS_PATH = "/sbin:/bin:/usr/sbin:/usr/bin"  # EL's, which lacks even /usr/local/bin


def own_command(folder: StateFolder, for_a_job: bool) -> str:
    """For `Machine.own_command`. A job's fixes go to an admin, who must not be told to run a user's copy as root."""
    program = sys.argv[0]
    if os.path.basename(program) != _NAME or shutil.which(_NAME, path=_SUDOS_PATH):
        return _NAME
    try:
        if for_a_job and not folder.has_daemon():
            return ""
    except OSError:  # it is another user's daemon, so there is another copy
        return _NAME
    return shlex.quote(os.path.abspath(program))
