"""The program's entry point, which puts the import path in a safe order and then runs a command.

A job's PYTHONPATH or current folder could replace the exporter's libraries with other versions. So these entries are
moved to the end of the import path, and until then this module imports nothing that they could replace. They are not
removed, because an installation may rely on them.

Child processes get the same order. The variable PYTHONPATH is not changed, because the user's own Python needs it.
"""

import os
import site
import sys

TYPE_CHECKING = False  # Importing `typing` must wait until the import path is in order.
if TYPE_CHECKING:
    from collections.abc import Sequence

    from gpu_health.children.launcher import Launcher


def in_order(path: list[str], given: list[str], standard: list[str], package_root: str) -> list[str]:
    """Returns the import path with the standard library first and the user's entries last.

    `given` lists the user's entries, `standard` lists those of the standard library, and `package_root` is the folder
    that contains this package.

    The exporter itself may be installed through PYTHONPATH. Its libraries then come after `package_root` in that
    variable, and a job adds its own entries at the front. So `package_root` and the entries after it are placed
    directly after the standard library.
    """
    installed = given[given.index(package_root) :] if package_root in given else []
    return sorted(path, key=lambda entry: 0 if entry in standard else 1 if entry in installed else 2 + (entry in given))


def reorder_import_path() -> None:
    """Reorders `sys.path`, so that the exporter's libraries are found before those of a job."""
    library = os.path.dirname(os.__file__)
    standard = [entry for entry in sys.path if entry in (library, os.path.join(library, "lib-dynload"))]
    package_root = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
    variable = "" if sys.flags.ignore_environment else os.environ.get("PYTHONPATH", "")
    entries = variable.split(os.pathsep) if variable else []
    try:
        current = os.getcwd()  # `python -m` puts the current folder first in the import path.
    except OSError:  # The current folder has been deleted.
        current = os.sep
    given = [os.path.normpath(os.path.join(current, entry)) for entry in entries]
    if current != package_root and current not in given:
        given.insert(0, current)
    own_sites = site.getsitepackages()
    sys.path[:] = in_order(sys.path, [entry for entry in given if entry not in own_sites], standard, package_root)


def main(arguments: "Sequence[str] | None" = None, launcher: "Launcher | None" = None) -> int:
    if arguments is None:  # A program that calls `main` with arguments keeps its own import path.
        reorder_import_path()
    from gpu_health.commands.dispatch import dispatch

    return dispatch(sys.argv[1:] if arguments is None else arguments, launcher)
