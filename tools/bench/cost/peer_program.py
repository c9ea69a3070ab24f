"""Starts nvitop-exporter. This runs in the peer's own virtual environment."""

import importlib
import os
import sys

import pynvml

from gpu_health.simulator.world import FOLDER_VARIABLE

if FOLDER_VARIABLE in os.environ:
    from gpu_health.simulator.nvml_library import NvmlLibrary
    from tools.bench.cost.counted import TALLY_VARIABLE, CountedLibrary

    pynvml.nvmlLib = CountedLibrary() if TALLY_VARIABLE in os.environ else NvmlLibrary()

cli = importlib.import_module("nvitop_exporter.cli")
# Whatever its flags say, it works out a default host name by pointing a socket at an outside address.
vars(cli)["get_ip_address"] = lambda: "127.0.0.1"
sys.exit(cli.main())
