"""Sends commands to the kit's helper processes and reads their answers. `serving` describes the protocol."""

from __future__ import annotations

import json
import sys
from collections.abc import Mapping, Sequence
from typing import IO, Any

from gpu_health.sources.cuda import NO_MPS
from tools.realcard.results import read_capped
from tools.realcard.session import Failed, Session, Skipped


def pinned_to(uuid: str) -> dict[str, str]:
    """Returns the environment variables that let a process see only this GPU or MIG instance."""
    return {"CUDA_VISIBLE_DEVICES": uuid}


class Conversation:
    """The pipes to and from one helper. A wait for an answer ends only at the time limit of the step."""

    def __init__(self, name: str, commands: IO[bytes], answers: IO[bytes]) -> None:
        self._name, self._commands, self._answers = name, commands, answers

    def send(self, *command: object) -> None:
        self._commands.write(json.dumps(command).encode() + b"\n")
        self._commands.flush()

    def answer(self) -> Any:
        """Returns the next result. Skips the step if the helper refused, and fails it if the helper had an error."""
        while not (line := self._answers.readline()).startswith(b'{"'):  # A library may print lines of its own.
            if not line:
                raise Failed(self._describe_end())
        answer = json.loads(line)
        if "refusal" in answer:
            raise Skipped(f"{self._name} stopped to leave the GPU to another user: {answer['refusal']}")
        if "error" in answer:
            raise Failed(f"{self._name} failed: {answer['error']}")
        return answer["result"]

    def ask(self, *command: object) -> Any:
        self.send(*command)
        return self.answer()

    def _describe_end(self) -> str:
        return f"{self._name} ended"


class HelperProcess(Conversation):
    """A helper that runs as a separate process, and stops when its standard input closes."""

    def __init__(self, session: Session, name: str, command: Sequence[str], variables: Mapping[str, str] = {}) -> None:
        self.process, _, self._errors = session.start(command, {**NO_MPS, **variables}, piped=True)
        assert self.process.stdin and self.process.stdout
        super().__init__(name, self.process.stdin, self.process.stdout)

    def exit(self) -> None:
        self._commands.close()
        if self.process.wait():
            raise Failed(self._describe_end())

    def _describe_end(self) -> str:
        return f"{self._name} ended with status {self.process.wait()}: {read_capped(self._errors)[-300:].strip()}"


def new_job(session: Session, variables: Mapping[str, str] = {}) -> HelperProcess:
    """Starts the kit's GPU job, which then waits for commands."""
    return HelperProcess(session, "the job", [sys.executable, "-m", "tools.realcard.job"], variables)
