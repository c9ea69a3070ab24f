"""Copies the version, the licence and the project's address into the chart, the Dockerfile and the docs."""

import json
import re
import sys
from pathlib import Path

import yaml

from gpu_health import __version__

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

ROOT = Path(__file__).resolve().parents[1]
CHART_NOTICE = "# `make generate` writes version, appVersion, home and the licence: see docs/contributing.md.\n"


def _chart(text: str, licence: str, address: str) -> str:
    chart = yaml.safe_load(text) | {"version": __version__, "appVersion": __version__, "home": address}
    annotations = chart.get("annotations", {}) | {"artifacthub.io/license": licence}
    chart["annotations"] = {key: value for key, value in annotations.items() if value}
    return CHART_NOTICE + yaml.safe_dump(
        {key: value for key, value in chart.items() if value}, sort_keys=False, width=120
    )


def _dockerfile(text: str, licence: str, address: str) -> str:
    labels = {"title": "gpu-health-exporter", "version": __version__, "licenses": licence, "url": address}
    words = [f"org.opencontainers.image.{key}={json.dumps(value)}" for key, value in labels.items() if value]
    return re.sub(r"(?m)^LABEL (.*\\\n)*.*", lambda _: "LABEL " + " \\\n      ".join(words), text)


def _image_tags(text: str, licence: str, address: str) -> str:
    return re.sub(r"(?<=\$IMAGE:)\d[\w.]*", __version__, text)


def files(root: Path = ROOT) -> dict[Path, str]:
    """Returns the updated text of each file that holds such a copy, keyed by its path."""
    project = tomllib.loads((root / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    licence, address = project.get("license", ""), project.get("urls", {}).get("Homepage", "")
    stamps = {
        root / "helm/gpu-health-exporter/Chart.yaml": _chart,
        root / "Dockerfile": _dockerfile,
        root / "docs/kubernetes.md": _image_tags,
    }
    return {path: stamp(path.read_text(encoding="utf-8"), licence, address) for path, stamp in stamps.items()}


if __name__ == "__main__":
    for path, text in files().items():
        path.write_text(text, encoding="utf-8")
