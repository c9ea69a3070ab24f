"""A simulated GPU node that replaces NVML and CUDA in the demo and in the tests."""
