"""Asks the user's own Python what its PyTorch sees, and has that PyTorch compute with a tiny tensor."""

from __future__ import annotations

import ast
import asyncio
import contextlib
import shutil
import signal
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import replace
from typing import Any

from gpu_health.children.channel import PROBE_NAME
from gpu_health.common.text import duration, printable
from gpu_health.doctor.observations import TensorTry, Torch
from gpu_health.sources.child import GRACE
from gpu_health.sources.external_command import ExternalCommand

# Given what PyTorch sees, this gives the devices on which PyTorch may make a context, for as long as it is open.
Permission = Callable[[Torch], AbstractAsyncContextManager[Sequence[int]]]

_ANSWER, _TENSOR = "torch answers: ", "torch tried: "
_CHECK_EVERY = 0.02  # the seconds between two checks for an answer
_LONGEST_ERROR = 400
# This script first says what PyTorch sees, which creates no CUDA context. It then reads the numbers of the devices on
# which it may create one.
# It removes the current folder, which -c adds to sys.path, because another user could have put a harmful torch.py
# there. It imports only torch, built-in modules and one that torch needs, because the job's PYTHONPATH may replace any
# other module.
# PyTorch opens the driver. So, like a probe, the script takes a name that `pause` looks for, and ends when `doctor`
# ends or is suspended.
_SCRIPT = f"""
import sys, posix
if sys.path[:1] == [""]:
    del sys.path[0]
try:
    import _thread, time
    def stat(pid):
        with open("/proc/%s/stat" % pid, "rb") as file:
            return file.read().rpartition(b") ")[2].split()
    def follow(parent):
        while int(stat("self")[1]) == parent and stat(parent)[0] != b"T":
            time.sleep(0.1)
        posix._exit(1)
    _thread.start_new_thread(follow, (int(stat("self")[1]),))
    with open("/proc/self/comm", "w") as file:
        file.write({PROBE_NAME!r})
except Exception:
    pass

def say(prefix, answer):
    print("\\n" + prefix + ascii(answer), flush=True)

def describe(error):
    return ("%s: %s" % (type(error).__name__, error))[:2000]

def or_else(default, question):
    try:
        return question()
    except Exception:
        return default

def why_unavailable(warned):
    try:
        torch.cuda.init()
    except AttributeError:
        pass
    except Exception as error:
        warned.append(describe(error))
    return " ".join(dict.fromkeys(text.partition("(Triggered internally")[0] for text in warned))

warned = []
try:
    import warnings
    warnings.showwarning = lambda message, *_, **__: warned.append(str(message)[:2000])
    import torch
    warned[:] = [text for text in warned if "CUDA" in text]
    warnings.simplefilter("always", UserWarning)
    count, available = int(torch.cuda.device_count()), bool(torch.cuda.is_available())
    answer = dict(version=str(torch.__version__), cuda=str(torch.version.cuda or ""), count=count, available=available)
    if available:
        answer["architectures"] = or_else([], lambda: [str(name) for name in torch.cuda.get_arch_list()])
        answer["capabilities"] = or_else(
            [], lambda: [[int(part) for part in torch.cuda.get_device_capability(n)] for n in range(count)])
    else:
        answer["error"] = why_unavailable(warned)
except BaseException as error:
    answer = dict(problem=describe(error))
say({_ANSWER!r}, answer)

for number in map(int, sys.stdin.readline().split()):
    try:
        # Some versions of PyTorch also make a context on the current device, which is cuda:0 until it is set.
        if hasattr(torch.cuda, "set_device"):
            torch.cuda.set_device(number)
        (torch.ones(1, device="cuda:%d" % number) + 1).item()
        say({_TENSOR!r}, [number, "works", ""])
    except (AttributeError, TypeError) as error:
        # These come from a changed or incomplete torch module, and say nothing about CUDA.
        say({_TENSOR!r}, [number, "not_tried", describe(error)])
    except BaseException as error:
        say({_TENSOR!r}, [number, "failed", describe(error)])
        break
posix._exit(0)
"""


def active_python(variables: Mapping[str, str]) -> str | None:
    """Returns the Python in the first PATH folder that has one. That is the activated environment's Python."""
    folders = filter(None, variables.get("PATH", "").split(":"))
    found = (shutil.which(name, path=folder) for folder in folders for name in ("python3", "python"))
    return next(filter(None, found), None)


async def ask(
    python: str, requested: bool, variables: Mapping[str, str], timeout: float, permission: Permission | None = None
) -> Torch:
    """Asks this Python what its PyTorch sees, and tries a tensor where `permission` allows it.

    The job's variables are passed on unchanged, PYTHONPATH included. Cancelling kills the Python.
    """
    try:
        with contextlib.closing(_Script(python, variables)) as script:
            torch = await _examine(script, timeout, permission)
    except OSError as error:
        torch = Torch(problem=f"Python can't be run: {error.strerror}")
    return replace(torch, python=printable(python), requested=requested)


class _Script(ExternalCommand):
    """The script, running in the user's Python."""

    def __init__(self, python: str, variables: Mapping[str, str]) -> None:
        super().__init__([python, "-c", _SCRIPT], variables, stdin=subprocess.PIPE)

    def answers(self, prefix: str) -> list[Any]:
        """Returns the whole answers with this prefix that the script has given so far."""
        answers = []
        for line in self.end_of_output().decode(errors="replace").split("\n")[:-1]:
            if line.startswith(prefix):
                with contextlib.suppress(ValueError, SyntaxError):
                    answers.append(ast.literal_eval(line.removeprefix(prefix)))
        return answers

    def allow(self, devices: Sequence[int]) -> None:
        """Tells the script on which devices to try a tensor. It can be told only once."""
        if (pipe := self.process.stdin) and not pipe.closed:
            with contextlib.suppress(OSError), pipe:
                pipe.write(f"{' '.join(map(str, devices))}\n".encode())

    async def wait(self, timeout: float, for_prefix: str = "") -> None:
        """Waits until the script has ended, or has given an answer with the prefix."""
        deadline = time.monotonic() + timeout
        while self.process.poll() is None and time.monotonic() < deadline:
            if for_prefix and self.answers(for_prefix):
                return
            await asyncio.sleep(_CHECK_EVERY)

    async def end(self) -> None:
        self.allow(())
        if self.process.poll() is None:
            self.kill()
            await self.wait(GRACE)


async def _examine(script: _Script, timeout: float, permission: Permission | None) -> Torch:
    async with contextlib.AsyncExitStack() as held:
        try:
            await script.wait(timeout, _ANSWER)
            torch = _first_answer(script, timeout)
            if not (permission and torch.available and torch.cuda_version):
                return torch
            devices = await held.enter_async_context(permission(torch))
            script.allow(devices)
            await script.wait(timeout if devices else 0)
            return replace(torch, tensors=_tensors(script, devices, timeout))
        finally:
            await script.end()  # The contexts end before the permission does.


def _short(error: object) -> str:
    """Puts PyTorch's error on one line, without the general hints that follow every CUDA error."""
    text = str(error)
    for hint in ("\nSearch for `", "\nCUDA kernel errors might", "\nException raised from"):
        text = text.partition(hint)[0]
    return printable(" ".join(text.split()), _LONGEST_ERROR).rstrip(".")


def _first_answer(script: _Script, timeout: float) -> Torch:
    status = script.process.poll()
    with contextlib.suppress(ValueError, TypeError, AttributeError, IndexError):
        answer = script.answers(_ANSWER)[-1]
        return Torch(
            printable(answer.get("version", "")),
            printable(answer.get("cuda", "")),
            int(answer.get("count", 0)),
            bool(answer.get("available")),
            _short(answer.get("problem", "")),
            start_error=_short(answer.get("error", "")),
            architectures=tuple(map(printable, answer.get("architectures", ()))),
            capabilities=tuple((int(major), int(minor)) for major, minor in answer.get("capabilities", ())),
        )
    if status is None:
        return Torch(problem=f"Python did not answer within {duration(timeout)}", timed_out=True)
    return Torch(problem=f"Python ended with status {status} and no answer")


def _tensors(script: _Script, devices: Sequence[int], timeout: float) -> tuple[TensorTry, ...]:
    """Returns the script's tries. If it stopped in the middle, the try that it did not finish comes last."""
    status, tries = script.process.poll(), []
    with contextlib.suppress(ValueError, TypeError):
        tries = [TensorTry(int(cuda), result, _short(error)) for cuda, result, error in script.answers(_TENSOR)]
    if len(tries) >= len(devices) or any(tried.result == "failed" for tried in tries):
        return tuple(tries)
    cuda = devices[len(tries)]
    if status is None:
        return (*tries, TensorTry(cuda, "timed_out", f"Python did not answer within {duration(timeout)}"))
    # A Python that someone else killed has not failed. Nor has one whose wrapper did not pass its input on.
    has_crashed = status not in (0, -signal.SIGKILL, -signal.SIGTERM, 128 + signal.SIGKILL, 128 + signal.SIGTERM)
    return (*tries, TensorTry(cuda, "failed" if has_crashed else "not_tried", f"Python ended with status {status}"))
