"""Copies the running Python out of its conda environment into the archive, and makes the copy work from any folder."""

import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

CONDA = Path(sys.prefix)
LIBRARY = Path(sysconfig.get_path("stdlib")).relative_to(CONDA)
PACKAGES = LIBRARY / "site-packages"

# These parts of the standard library are large or need an extra library, and the exporter does not use them.
LEFT_OUT = [
    *("__pycache__", "config-3*", "ensurepip", "idlelib", "pydoc_data", "site-packages", "test", "venv"),
    *("curses", "_curses*", "readline.*", "tkinter", "_tkinter.*", "turtle*", "_uuid.*"),
    *("_ctypes_test.*", "_test*", "_xxtest*", "xx*"),
    *("_sysconfigdata_*conda*", "_sysconfigdata_*.orig"),  # These are only for compiling with conda's compilers.
]
# These libraries are not copied, because the driver's libraries and the C library need the host's versions.
OF_THE_HOST = re.compile(r"(ld-linux.*|libc|libdl|libgcc_s|libm|libpthread|librt|libutil)\.so\.\d+")


def tool(name: str, *arguments: str | Path) -> str:
    """Runs a program of the conda environment, and returns its output.

    The names of the compiler and the binutils begin with the target platform.
    """
    (program,) = [*CONDA.glob(f"bin/{name}")] or CONDA.glob(f"bin/*-conda-linux-gnu-{name}")
    return subprocess.run([program, *arguments], check=True, stdout=subprocess.PIPE, text=True).stdout


def _private(name: str) -> str:
    """Returns a name for the archive's copy of a library that no other library has.

    The copy then can't replace a library that the driver loads, and a job's library can't replace the copy.
    """
    return name.replace(".so", "-gpu-health.so", 1)


def _bring_libraries(binary: Path, folder: Path) -> set[Path]:
    """Copies the libraries that a binary needs into the folder, and links the binary to them. Returns the originals."""
    originals = set()
    needed = [name for name in tool("patchelf", "--print-needed", binary).split() if not OF_THE_HOST.fullmatch(name)]
    tool("strip", "--strip-unneeded", binary)  # Strip first, because strip can damage a file that patchelf has changed.
    for name in needed:
        original, copy = (CONDA / "lib" / name).resolve(strict=True), folder / _private(name)
        if not copy.exists():
            shutil.copy(original, copy)
            originals |= {original, *_bring_libraries(copy, folder)}
            tool("patchelf", "--set-soname", copy.name, copy)
        tool("patchelf", "--replace-needed", name, copy.name, binary)
    if needed:  # Use RPATH, because LD_LIBRARY_PATH does not override it.
        path = "$ORIGIN" + "/.." * len(binary.parent.relative_to(folder).parts)
        tool("patchelf", "--force-rpath", "--set-rpath", path, binary)
    else:
        tool("patchelf", "--remove-rpath", binary)
    return originals


def add_python(runtime: Path) -> set[Path]:
    """Copies Python into the archive. Returns the paths of the programs and libraries that were copied."""
    interpreter = Path(sys.executable).resolve()
    left_out = shutil.ignore_patterns(*LEFT_OUT)
    shutil.copytree(CONDA / LIBRARY, runtime / LIBRARY, ignore=left_out, copy_function=shutil.copyfile)
    shutil.copy(interpreter, runtime / "python3")
    # This file sets the import path for the exporter and its children, whatever the environment variables say.
    (runtime / "python3._pth").write_text(f"{LIBRARY}\n{LIBRARY}/lib-dynload\n{PACKAGES}\n")

    taken = {interpreter}
    for binary in [runtime / "python3", *sorted((runtime / LIBRARY).glob("lib-dynload/*.so"))]:
        taken |= _bring_libraries(binary, runtime / "lib")
    return taken


def compile_all(runtime: Path) -> None:
    """Compiles bytecode that is never checked against the source's time, which unpacking or copying may change."""
    options = ["-q", "-f", "-j0", "--invalidation-mode=unchecked-hash", "-s", str(runtime)]
    subprocess.run(
        [sys.executable, "-IB", "-m", "compileall", *options, runtime / "lib"], check=True, stdout=sys.stderr
    )
