"""The `__main__` of the packed kit. It unpacks the archive first, because compiled modules can't load from a zip."""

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
            print(f"{folder} is mounted noexec, so no library can load. Set TMPDIR to another folder.", file=sys.stderr)
            return 2
        with archive:
            archive.extractall(folder)
        # The kit's packages must come before the machine's packages, in this process and in every child.
        sys.path[:1] = paths = [folder, f"{folder}/exporter", f"{folder}/packages"]
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [*paths, os.environ.get("PYTHONPATH")]))
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
        # Compile now, as an installation does, so that the timings don't include compiling.
        compileall.compile_dir(f"{folder}/exporter", quiet=2)
        from tools.realcard.main import main as run_kit

        return run_kit()


if __name__ == "__main__":
    sys.exit(main())
