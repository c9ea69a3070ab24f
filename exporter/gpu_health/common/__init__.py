"""General helpers that every package may use. Nothing here depends on GPUs."""
