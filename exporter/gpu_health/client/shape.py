"""Checks that a daemon's answer has the shape that this release needs. After this check, its keys can be trusted."""

from __future__ import annotations

from typing import Any, Generic, TypeVar, cast

from pydantic import TypeAdapter
from pydantic_core import SchemaValidator, ValidationError, core_schema

from gpu_health import __version__
from gpu_health.common.text import printable

T = TypeVar("T")


class WrongShape(Exception):
    """The message says what is wrong with an answer, and what to do. It does not name the daemon."""

    def __init__(self, problem: str) -> None:
        super().__init__(
            f"the daemon is older than this command ({__version__}), or it is another program: {problem}. "
            "Upgrade and restart the daemon, or check its address"
        )


class Shape(Generic[T]):
    """The keys and types of one kind of answer. A newer daemon may add keys, and may use words that we don't know."""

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
    """Copies a schema, so that it takes any text for a word such as a reason, and stops at a list's first bad item."""
    if isinstance(schema, list):
        return list(map(_adapted, schema))
    if not isinstance(schema, dict):
        return schema
    if schema.get("type") == "literal":
        return core_schema.str_schema()
    copy = {key: _adapted(value) for key, value in schema.items()}
    return copy | {"fail_fast": True} if schema.get("type") == "list" else copy
