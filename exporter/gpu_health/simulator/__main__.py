"""python -m gpu_health.simulator FOLDER [ARGUMENTS]: runs the exporter on the simulated node in FOLDER."""

import sys
from pathlib import Path

from gpu_health.cli import main
from gpu_health.simulator.node import launcher

if len(sys.argv) < 2 or not Path(sys.argv[1], "node.json").is_file():
    sys.exit(__doc__)
sys.exit(main(sys.argv[2:], launcher(Path(sys.argv[1]).absolute())))
