"""Writes the dashboards as JSON: python -m tools.dashboards.generate [FOLDER]"""

import argparse
from pathlib import Path

from grafana_foundation_sdk.cog.encoder import JSONEncoder

from tools.dashboards import fleet, node

DASHBOARDS = {"fleet": fleet.dashboard, "node": node.dashboard}


def main() -> None:
    parser = argparse.ArgumentParser(description="Write the Grafana dashboards as JSON.")
    parser.add_argument("folder", nargs="?", type=Path, default=Path(__file__).parents[2] / "grafana/dashboards")
    folder = parser.parse_args().folder
    folder.mkdir(parents=True, exist_ok=True)
    encoder = JSONEncoder(sort_keys=True, indent=2)
    for name, make in DASHBOARDS.items():
        (folder / f"{name}.json").write_text(encoder.encode(make()) + "\n")


if __name__ == "__main__":
    main()
