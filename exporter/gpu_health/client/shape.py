"""Checks that a daemon's answer has the keys and types that this release needs, so that other code can rely on them."""

from __future__ import annotations

from typing import Any, Generic, TypeVar, cast

from pydantic import TypeAdapter
from pydantic_core import SchemaValidator, ValidationError, core_schema

from gpu_health import __version__
from gpu_health.common.text import printable

T = TypeVar("T")


class WrongShape(Exception):
    """The error for an answer that lacks a key or has a value of the wrong type.

    The message says what is wrong and what to do. The caller adds the daemon's address.
    """

    def __init__(self, problem: str) -> None:
        super().__init__(
            f"the daemon is older than this command ({__version__}), or another program has this address: {problem}. "
            "Upgrade and restart the daemon, or check its address"
        )


class Shape(Generic[T]):
    """The keys and types of one kind of answer. Unknown keys and names, which a newer daemon may send, are allowed."""

    def __init__(self, kind: type[T]) -> None:
        self._validator = SchemaValidator(_adapted(TypeAdapter(kind).core_schema))

    def check(self, answer: object) -> T:
        """Returns the answer unchanged, or raises WrongShape."""
        try:
            self._validator.validate_python(answer, strict=True)
        except ValidationError as errors:
            first = errors.errors()[0]
            key = printable(".".join(map(str, first["loc"])), 80)
            if not key:
                raise WrongShape("its answer is not a JSON object") from None
            problem = "has no" if first["type"] == "missing" else "has the wrong type of value for"
            raise WrongShape(f"its answer {problem} {key!r}") from None
        return cast(T, answer)


def _adapted(schema: Any) -> Any:
    """Returns a copy of a schema with two changes.

    Any string is accepted in place of a fixed set of names, such as the reasons. The check of a list stops at its first
    bad item.
    """
    if isinstance(schema, list):
        return list(map(_adapted, schema))
    if not isinstance(schema, dict):
        return schema
    if schema.get("type") == "literal":
        return core_schema.str_schema()
    copy = {key: _adapted(value) for key, value in schema.items()}
    return copy | {"fail_fast": True} if schema.get("type") == "list" else copy
