"""How a process of the kit takes orders: a method's name and arguments on each line, and a JSON line in answer.

It imports only the standard library, since the machine's own Python runs it too.
"""

from __future__ import annotations

import json
import select
from typing import Any


class Refusal(Exception):
    """Someone else has begun to use the GPU."""


def has_next_command() -> bool:
    """Also true once the standard input has closed."""
    return bool(select.select([0], [], [], 0)[0])


def serve(servant: object, source: int | str = 0, destination: int | str = 1) -> None:
    """Until the source closes. It is read unbuffered, so that `has_next_command` sees what is waiting."""
    with open(source, "rb", buffering=0) as commands, open(destination, "w", closefd=destination != 1) as answers:
        for line in commands:
            name, *arguments = json.loads(line)
            try:
                answer: dict[str, Any] = {"result": getattr(servant, name)(*arguments)}
            except Refusal as refusal:
                answer = {"refusal": str(refusal)}
            except RuntimeError as error:
                answer = {"error": str(error)}
            print(json.dumps(answer), file=answers, flush=True)
