"""The probe: the child process that tries CUDA once. It writes JSON lines, and imports as little as possible."""
