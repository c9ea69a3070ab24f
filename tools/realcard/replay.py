"""Runs the exporter on a driver's recorded answers.

Usage: python -m tools.realcard.replay RECORDING SCENE [ARGUMENTS]

Each call gets the answer that was recorded for its function and arguments. The order and the number of calls don't
matter. A call that was never recorded gets the answer "not supported".
"""

from __future__ import annotations

import ctypes
import json
import os
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from gpu_health.children.launcher import Launcher
from tools.realcard.recorded_calls import ABSENT, HANDLE, HANG, Answer, Call, HandleNames, ProbeData, write
from tools.realcard.recorder import cuda_scope

FORMAT = 1
NVML_NOT_SUPPORTED, CUDA_NOT_SUPPORTED = 3, 801
_NVML_INSUFFICIENT_SIZE = 7
_ANSWERS_VARIABLE = "RECORDED_GPU_ANSWERS"


class Replay:
    """A stand-in for NVML or CUDA that gives recorded answers."""

    def __init__(self, answers: Mapping[str, Answer], not_supported: int, scope: str = "") -> None:
        self._answers, self._not_supported, self._scope = answers, not_supported, scope
        self._handles: HandleNames = {}
        self._addresses: dict[str, ctypes.c_char] = {}
        self._data = ProbeData()

    def __getattr__(self, symbol: str) -> Callable[..., Any]:
        if self._answers.get(symbol) == [ABSENT] or not symbol.startswith(("nvml", "cu")):
            raise AttributeError(symbol)
        if symbol == "nvmlErrorString":
            return lambda _: b"recorded error"
        return lambda *arguments: self._answer(Call(symbol, arguments, self._handles, self._scope))

    def _answer(self, call: Call) -> int:
        code, *outputs = self._answers.get(call.key, [self._not_supported])
        if call.symbol.startswith("nvmlEventSetWait"):
            time.sleep(0.5)  # The real call waits too.
        while code == HANG:
            time.sleep(60)
        if code:
            return int(code)
        too_small = False
        for target, recorded in zip(call.outputs, outputs, strict=False):
            room = target.value if isinstance(target, ctypes.c_uint) else 0
            self._write_output(call, target, recorded)
            too_small |= "RunningProcesses" in call.symbol and isinstance(target, ctypes.c_uint) and target.value > room
        for key, item, result in call.items:
            if key in self._answers:
                write(result, self._answers[key][1])
            else:
                item.nvmlReturn = self._not_supported
        if call.symbol.startswith("cuMemcpyDtoH"):
            write(call.arguments[0], self._data.xor_right_result(bytes.fromhex(outputs[0])))
        call.name_handles()
        self._data.follow(call)
        return _NVML_INSUFFICIENT_SIZE if too_small else 0

    def _write_output(self, call: Call, target: Any, recorded: str) -> None:
        if recorded == HANDLE:
            # A device keeps its handle, and each allocation gets a new one.
            owner = f"{call.key} {id(target)}" if call.symbol.endswith("Alloc") else call.key
            address = ctypes.addressof(self._addresses.setdefault(owner, ctypes.c_char()))
            ctypes.c_void_p.from_buffer(target).value = address
        elif isinstance(target, ctypes.c_char_p):
            target.value = bytes.fromhex(recorded)
        else:
            write(target, recorded)


def _recorded_answers() -> Mapping[str, Answer]:
    return dict(json.loads(Path(os.environ[_ANSWERS_VARIABLE]).read_bytes()))


def worker() -> None:
    from gpu_health.children.nvml.main import main

    main(Replay(_recorded_answers(), NVML_NOT_SUPPORTED))


def probe() -> None:
    from gpu_health.children.probe.main import main

    main(Replay(_recorded_answers(), CUDA_NOT_SUPPORTED, cuda_scope()))


def load_scene(path: Path, name: str) -> dict[str, Any]:
    recording = json.loads(path.read_bytes())
    if not isinstance(recording, dict) or recording.get("format") != FORMAT:
        raise ValueError(f"the file is not a recording of format {FORMAT}")
    if name not in recording["scenes"]:
        raise ValueError(f"the recording has no scene {name!r}; it has {', '.join(recording['scenes']) or 'none'}")
    return dict(recording["scenes"][name])


def lay_out(scene: Mapping[str, Any], folder: Path) -> tuple[list[str], Launcher]:
    """Writes the scene's procfs and sysfs into a folder. Returns the flags and the launcher that replay the scene."""

    def place(name: str) -> Path:
        if not (path := (folder / name).resolve()).is_relative_to(folder.resolve()):
            raise ValueError(f"{name!r} leads out of the scene's folder")
        path.parent.mkdir(parents=True, exist_ok=True)
        return path

    for name in ("proc", "sys", *scene["host"]["folders"]):
        place(name).mkdir(exist_ok=True)
    for name, text in {**scene["host"]["files"], "kmsg": "", "answers.json": json.dumps(scene["answers"])}.items():
        place(name).write_text(text)
    for name, target in scene["host"]["links"].items():
        place(name).symlink_to(target)
    paths = {"kmsg.path": "kmsg", "path.procfs": "proc", "path.sysfs": "sys", "state.dir": "state"}
    module = "tools.realcard.replay"
    environment = {_ANSWERS_VARIABLE: str(folder / "answers.json")}
    launcher = Launcher(f"{module}:worker", f"{module}:probe", environment, simulated=True)
    return [f"--{flag}={folder / name}" for flag, name in paths.items()], launcher


def main(arguments: list[str]) -> int:
    from gpu_health import cli

    if len(arguments) < 2:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory(prefix="gpu-health-replay-", ignore_cleanup_errors=True) as folder:
        try:
            flags, launcher = lay_out(load_scene(Path(arguments[0]), arguments[1]), Path(folder))
        except (OSError, ValueError) as error:
            sys.exit(f"{arguments[0]}: {error}")
        except (KeyError, TypeError, AttributeError) as error:
            sys.exit(f"{arguments[0]}: a part of the recording is missing or malformed: {error}")
        return cli.main([*flags, *arguments[2:]], launcher)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
