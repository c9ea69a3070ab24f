"""Completes a document that a test wrote by hand, so that the client takes it for a daemon's answer."""

from typing import Literal, get_args, get_origin, get_type_hints

from typing_extensions import is_typeddict

from gpu_health.model.status import Status

TIME = "2025-01-01T00:00:00Z"


def whole(document, kind=Status):
    """Returns the document with an empty value for each required key that it lacks."""
    if get_origin(kind) is list:
        return [whole(item, get_args(kind)[0]) for item in document]
    if not is_typeddict(kind):
        return document
    hints = get_type_hints(kind)
    missing = {key: TIME if key == "time" else _empty(hints[key]) for key in kind.__required_keys__ - document.keys()}
    return {key: whole(value, hints.get(key)) for key, value in (missing | document).items()}


def _empty(kind):
    if type(None) in get_args(kind):
        return None
    if get_origin(kind) is Literal:
        return get_args(kind)[0]
    return {} if is_typeddict(kind) else kind()
