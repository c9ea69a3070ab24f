"""Loads the settings. A flag overrides a GPU_HEALTH_* variable, and a variable overrides the config file."""

from __future__ import annotations

import argparse
import contextlib
import importlib.util
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from gpu_health.common.errors import BadSetting
from gpu_health.common.text import printable, suggestion
from gpu_health.config.settings import Settings

PREFIX = "GPU_HEALTH_"
# Kubernetes sets variables like these for every Service. Those of the exporter's Service begin with PREFIX, but are
# not settings, so they are ignored.
_SERVICE_VARIABLE = re.compile(r".*_(SERVICE_HOST|SERVICE_PORT\w*|PORT|PORT_\d+_(TCP|UDP|SCTP)\w*)")


class Setting(NamedTuple):
    """How one setting appears on the command line, in the environment and in the help."""

    flag: str
    variable: str
    kind: str
    default: object
    help: str


SETTINGS = {
    name: Setting(
        str(field.title),
        PREFIX + name.upper(),
        (field.examples or [""])[0],
        field.default,
        str(field.description),
    )
    for name, field in Settings.model_fields.items()
}

_MAPPING_SETTINGS = [name for name, each in SETTINGS.items() if "=" in each.kind]
_USUAL_FOR_THE_DAEMON = ("web_listen_address", "web_config_file", "expect_gpus", "owners_names", "compat_dcgm", "demo")
_USUAL_FOR_A_COMMAND = ("state_dir", "demo")

Given = dict[str, tuple[object, str]]  # for each field, its value and the name to use in an error message


def add_flags(parser: argparse.ArgumentParser, shown: bool = True) -> argparse._ArgumentGroup:
    """Adds a flag for every setting, and returns the group of common settings, which the help shows first.

    If `shown` is false, the help hides all the other settings.
    """
    if shown:
        usual = parser.add_argument_group(
            "settings that most sites need",
            "Every setting is also a GPU_HEALTH_* variable and a key of the config file.",
        )
    else:
        usual = parser.add_argument_group("settings (the daemon's other settings are accepted too)")
    others = parser.add_argument_group("other settings")
    usual.add_argument("--config.file", dest="config_file", metavar="FILE", help="Read settings from this YAML file.")
    for name, (flag, _, kind, default, help) in SETTINGS.items():
        help += f" Default: {default}." if default else ""
        group = usual if name in (_USUAL_FOR_THE_DAEMON if shown else _USUAL_FOR_A_COMMAND) else others
        options: dict[str, Any] = {"dest": name, "help": help if shown or group is usual else argparse.SUPPRESS}
        if kind:
            action = "append" if kind.endswith("...") else "store"
            group.add_argument(f"--{flag}", action=action, metavar=kind.removesuffix("..."), **options)
        else:
            group.add_argument(f"--{flag}", nargs="?", const="true", metavar="BOOL", **options)
            group.add_argument(f"--no-{flag}", dest=name, action="store_const", const="false", help=argparse.SUPPRESS)
    return usual


def load(arguments: argparse.Namespace, environment: Mapping[str, str] = os.environ) -> Settings:
    """Returns the settings from the flags, the variables and the config file. Raises BadSetting for a bad value."""
    file = arguments.config_file or environment.get(f"{PREFIX}CONFIG_FILE")
    from_file = _from_mapping(_read_file(Path(file)), Path(file)) if file else {}
    layers = [from_file, dict(_from_variables(environment)), _from_flags(arguments)]
    for layer in layers:  # A bad value is an error even if another layer overrides it.
        _validate(layer)
    settings = _validate(layers[0] | layers[1] | layers[2])
    if settings.owners_pod_resources and not importlib.util.find_spec("grpc"):
        raise BadSetting(
            "owners.pod-resources needs the kubernetes extra, which only the container image includes. "
            "In a clone of the source, run: pip install '.[kubernetes]'"
        )
    return settings


def load_readable(arguments: argparse.Namespace) -> Settings:
    """Returns the flags and the keys of the config file that have no mistake, and the defaults for the rest."""
    given: Given = {}
    with contextlib.suppress(BadSetting):
        for key, value in _read_file(Path(arguments.config_file)).items() if arguments.config_file else ():
            with contextlib.suppress(BadSetting):
                given |= _from_mapping({key: value}, Path(arguments.config_file))
    readable: Given = {}
    for name, value in [*given.items(), *_from_flags(arguments).items()]:
        with contextlib.suppress(BadSetting):
            _validate(readable | {name: value})
            readable[name] = value
    return _validate(readable)


def _from_flags(arguments: argparse.Namespace) -> Given:
    return {
        name: (value, f"--{SETTINGS[name].flag}")
        for name in SETTINGS
        if (value := getattr(arguments, name)) is not None
    }


def _validate(given: Given) -> Settings:
    try:
        return Settings.model_validate({name: value for name, (value, _) in given.items()})
    except ValidationError as errors:
        first = errors.errors()[0]
        raise BadSetting(f"{given[str(first['loc'][0])][1]}: {explain(first)}") from None


def explain(error: ErrorDetails) -> str:
    """Rewrites one of pydantic's errors as a short message that says what was expected."""
    message = error["msg"].removeprefix("Value error, ").replace("Input should be", "expected").partition(", unable")[0]
    value = error["input"]
    value = value[0] if isinstance(value, list) and len(value) == 1 else value
    return printable(f"{message}, not {printable(value, 80)!r}" if message.startswith("expected") else message, 400)


def _from_variables(environment: Mapping[str, str]) -> Iterator[tuple[str, tuple[object, str]]]:
    for variable, value in environment.items():
        name = variable.removeprefix(PREFIX).lower()
        if not variable.startswith(PREFIX) or name == "config_file" or _SERVICE_VARIABLE.fullmatch(variable):
            continue
        if name not in SETTINGS:
            known = (each.variable for each in SETTINGS.values())
            raise BadSetting(f"{printable(variable)} is not a setting{suggestion(variable, known)}")
        if value.strip():
            yield name, (value, f"{variable} ({SETTINGS[name].flag})")


def _read_file(path: Path) -> dict[str, Any]:
    from gpu_health.config.yaml_file import read_mapping  # PyYAML is loaded only if there is a file.

    return read_mapping(path)


def _from_mapping(mapping: dict[str, Any], path: Path) -> Given:
    """Returns the settings in a mapping that was read from the config file at `path`."""
    given: Given = {}
    for name, value in _flatten(mapping, "", path):
        where = f"{path}: {SETTINGS[name].flag}"
        if name in given and isinstance(value, dict) and isinstance(earlier := given[name][0], dict):
            value = earlier | value
        elif name in given:
            raise BadSetting(f"{where} is given twice")
        if isinstance(value, str) and SETTINGS[name].kind in ("FILE", "FOLDER", "SOCKET") and value[0] != "~":
            value = str(path.parent / value)
        given[name] = value, where
    return given


def _flatten(mapping: dict[str, Any], section: str, path: Path) -> Iterator[tuple[str, object]]:
    """Yields the field name and the value of each setting in the config file, whether its keys are nested or dotted."""
    for key, value in mapping.items():
        typed = f"{section}.{key.strip()}" if section else key.strip().removeprefix("--")
        name = re.sub(r"[-._ ]+", "_", typed.lower()).removeprefix(PREFIX.lower())
        is_section = any(known.startswith(f"{name}_") for known in SETTINGS)
        if name in SETTINGS:
            if value not in (None, ""):
                yield name, value
        elif table := next((each for each in _MAPPING_SETTINGS if name.startswith(f"{each}_")), None):
            yield table, {name.removeprefix(f"{table}_"): value}
        elif isinstance(value, dict) and (value or is_section):
            yield from _flatten(value, typed, path)
        elif is_section and value is not None:
            keys = ", ".join(each.flag for known, each in SETTINGS.items() if known.startswith(f"{name}_"))
            raise BadSetting(f"{path}: {printable(typed)} is a section, with the keys {keys}")
        elif not is_section:
            flags = (each.flag for each in SETTINGS.values())
            raise BadSetting(f"{path}: {printable(typed)} is not a setting{suggestion(typed.lower(), flags)}")
