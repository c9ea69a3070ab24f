"""The packed kit's `__main__`. Compiled modules can't be loaded from an archive, so it unpacks itself first."""

import compileall
import os
import platform
import sys
import tempfile
import zipfile


def main() -> int:
    archive = zipfile.ZipFile(os.path.dirname(__file__))
    wanted = archive.read("TARGET").decode()
    found = f"Python {sys.version_info[0]}.{sys.version_info[1]} on {sys.platform} {platform.machine()}"
    if found != wanted:
        print(f"This kit is for {wanted}, and this is {found}.", file=sys.stderr)
        return 2
    with tempfile.TemporaryDirectory(prefix="realcard-", ignore_cleanup_errors=True) as folder:
        if os.statvfs(folder).f_flag & os.ST_NOEXEC:
            print(f"No library can be loaded from {folder}, which is mounted noexec. Set TMPDIR.", file=sys.stderr)
            return 2
        with archive:
            archive.extractall(folder)
        # Ahead of whatever the machine has installed, here and in every child.
        sys.path[:1] = paths = [folder, f"{folder}/exporter", f"{folder}/packages"]
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [*paths, os.environ.get("PYTHONPATH")]))
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
        compileall.compile_dir(f"{folder}/exporter", quiet=2)  # as an installation does, or it would be timed
        from tools.realcard.main import main as run_kit

        return run_kit()


if __name__ == "__main__":
    sys.exit(main())
