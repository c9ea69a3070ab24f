"""The child that holds NVML. It writes JSON lines, and imports nothing heavy."""
