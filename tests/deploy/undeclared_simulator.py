"""The exporter on a simulated node, which doesn't say that it is: the controller would take it for the demo."""

import sys
from pathlib import Path

from gpu_health.children.launcher import Launcher
from gpu_health.cli import main
from gpu_health.simulator.node import launcher

simulated = launcher(Path(sys.argv[1]))
sys.exit(main(sys.argv[2:], Launcher(*simulated[:3])))
