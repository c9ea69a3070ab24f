"""The entry point. Until the import path is in order, it imports nothing that a job's PYTHONPATH could replace.

Keeps a job's PYTHONPATH and current folder from replacing our libraries.

Their entries move to the end of the path and are not dropped, since an install may rely on them. The children are
given the same order. The variable itself stays as it is, for the user's own Python.
"""

import os
import site
import sys


def in_order(path: list[str], given: list[str], standard: list[str], ours: str) -> list[str]:
    """`given` has the entries from the user, `standard` the standard library's, and `ours` holds this package.

    Where we were found through PYTHONPATH, our libraries follow us there, and a job puts its own entries in front.
    """
    installed = given[given.index(ours) :] if ours in given else []
    return sorted(path, key=lambda entry: 0 if entry in standard else 1 if entry in installed else 2 + (entry in given))


def put_ours_first() -> None:
    library = os.path.dirname(os.__file__)
    standard = [entry for entry in sys.path if entry in (library, os.path.join(library, "lib-dynload"))]
    ours = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
    variable = "" if sys.flags.ignore_environment else os.environ.get("PYTHONPATH", "")
    entries = variable.split(os.pathsep) if variable else []
    try:
        current = os.getcwd()  # `python -m` puts it first
    except OSError:  # it was removed
        current = os.sep
    given = [os.path.normpath(os.path.join(current, entry)) for entry in entries]
    if current != ours and current not in given:
        given.insert(0, current)
    own_sites = site.getsitepackages()
    sys.path[:] = in_order(sys.path, [entry for entry in given if entry not in own_sites], standard, ours)


TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

    from gpu_health.children.launcher import Launcher


def main(arguments: "Sequence[str] | None" = None, launcher: "Launcher | None" = None) -> int:
    if arguments is None:  # a program that calls us with arguments keeps its own path
        put_ours_first()
    from gpu_health.commands.dispatch import dispatch

    return dispatch(sys.argv[1:] if arguments is None else arguments, launcher)
