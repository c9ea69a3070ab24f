"""A Prometheus exporter that says whether each NVIDIA GPU can be used, and if not, why not and how to fix it."""

__version__ = "0.3.0"
