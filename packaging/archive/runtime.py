"""Cuts the archive's Python out of the conda environment that is running this, and makes it relocatable."""

import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

CONDA = Path(sys.prefix)
LIBRARY = Path(sysconfig.get_path("stdlib")).relative_to(CONDA)
PACKAGES = LIBRARY / "site-packages"

# Parts of the standard library that are large or bring a library of their own, and that a daemon has no use for.
LEFT_OUT = [
    *("__pycache__", "config-3*", "ensurepip", "idlelib", "pydoc_data", "site-packages", "test", "venv"),
    *("curses", "_curses*", "readline.*", "tkinter", "_tkinter.*", "turtle*", "_uuid.*"),
    *("_ctypes_test.*", "_test*", "_xxtest*", "xx*"),
    *("_sysconfigdata_*conda*", "_sysconfigdata_*.orig"),  # for compiling with conda's compilers
]
# The host's own: the driver's libraries and the C library expect to find these as the host has them.
OF_THE_HOST = re.compile(r"(ld-linux.*|libc|libdl|libgcc_s|libm|libpthread|librt|libutil)\.so\.\d+")


def tool(name: str, *arguments: str | Path) -> str:
    """Runs a program of the environment. Its compiler and binutils have the target in front of their names."""
    (program,) = [*CONDA.glob(f"bin/{name}")] or CONDA.glob(f"bin/*-conda-linux-gnu-{name}")
    return subprocess.run([program, *arguments], check=True, stdout=subprocess.PIPE, text=True).stdout


def _private(name: str) -> str:
    """No other library has this name, so ours can't stand in for one that the driver loads, nor a job's for ours."""
    return name.replace(".so", "-gpu-health.so", 1)


def _bring_libraries(binary: Path, folder: Path) -> set[Path]:
    """Copies what it needs into the folder, and points it there. Returns the originals."""
    originals = set()
    needed = [name for name in tool("patchelf", "--print-needed", binary).split() if not OF_THE_HOST.fullmatch(name)]
    tool("strip", "--strip-unneeded", binary)  # first, since strip can damage what patchelf has moved
    for name in needed:
        original, copy = (CONDA / "lib" / name).resolve(strict=True), folder / _private(name)
        if not copy.exists():
            shutil.copy(original, copy)
            originals |= {original, *_bring_libraries(copy, folder)}
            tool("patchelf", "--set-soname", copy.name, copy)
        tool("patchelf", "--replace-needed", name, copy.name, binary)
    if needed:  # as RPATH, which LD_LIBRARY_PATH doesn't override
        path = "$ORIGIN" + "/.." * len(binary.parent.relative_to(folder).parts)
        tool("patchelf", "--force-rpath", "--set-rpath", path, binary)
    else:
        tool("patchelf", "--remove-rpath", binary)
    return originals


def add_python(runtime: Path) -> set[Path]:
    """Returns the environment's programs and libraries that were taken."""
    interpreter = Path(sys.executable).resolve()
    left_out = shutil.ignore_patterns(*LEFT_OUT)
    shutil.copytree(CONDA / LIBRARY, runtime / LIBRARY, ignore=left_out, copy_function=shutil.copyfile)
    shutil.copy(interpreter, runtime / "python3")
    # This file fixes the import path, whatever the environment says, for the children too.
    (runtime / "python3._pth").write_text(f"{LIBRARY}\n{LIBRARY}/lib-dynload\n{PACKAGES}\n")

    taken = {interpreter}
    for binary in [runtime / "python3", *sorted((runtime / LIBRARY).glob("lib-dynload/*.so"))]:
        taken |= _bring_libraries(binary, runtime / "lib")
    return taken


def compile_all(runtime: Path) -> None:
    """Bytecode that is never checked against its source's time, which unpacking and copying may change."""
    options = ["-q", "-f", "-j0", "--invalidation-mode=unchecked-hash", "-s", str(runtime)]
    subprocess.run(
        [sys.executable, "-IB", "-m", "compileall", *options, runtime / "lib"], check=True, stdout=sys.stderr
    )
