"""Starts nvitop-exporter. This module runs in nvitop-exporter's own virtual environment."""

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
# nvitop-exporter finds its default host name by connecting a socket to an outside address, even if a flag gives the
# name. This replacement prevents that connection.
vars(cli)["get_ip_address"] = lambda: "127.0.0.1"
sys.exit(cli.main())
