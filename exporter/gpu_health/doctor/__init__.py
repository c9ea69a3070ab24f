"""The `doctor` command, which explains why CUDA work fails in one process's environment."""
