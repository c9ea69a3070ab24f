"""The command loop of the kit's helper processes.

Each command is a line of JSON with a method's name and arguments, and each answer is a line of JSON. This module
imports only the standard library, because the machine's own Python runs it too.
"""

from __future__ import annotations

import json
import select
from typing import Any


class Refusal(Exception):
    """Raised by a helper when someone else has begun to use the GPU."""


def has_next_command() -> bool:
    """Returns whether a command is waiting, or the standard input has closed."""
    return bool(select.select([0], [], [], 0)[0])


def serve(helper: object, source: int | str = 0, destination: int | str = 1) -> None:
    """Calls the helper's methods as commands arrive, until the source closes.

    The source is read without a buffer, so that `has_next_command` can see a waiting command.
    """
    with open(source, "rb", buffering=0) as commands, open(destination, "w", closefd=destination != 1) as answers:
        for line in commands:
            name, *arguments = json.loads(line)
            try:
                answer: dict[str, Any] = {"result": getattr(helper, name)(*arguments)}
            except Refusal as refusal:
                answer = {"refusal": str(refusal)}
            except RuntimeError as error:
                answer = {"error": str(error)}
            print(json.dumps(answer), file=answers, flush=True)
