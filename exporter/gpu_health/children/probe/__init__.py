"""The child that tries CUDA once. It writes JSON lines, and imports next to nothing."""
