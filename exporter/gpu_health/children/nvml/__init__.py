"""The worker: the child process that calls NVML. It writes JSON lines, and imports no large modules."""
