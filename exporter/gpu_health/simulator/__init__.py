"""A pretend node that stands in for NVML and CUDA, for the demo and the tests."""
