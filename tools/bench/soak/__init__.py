"""The endurance soak: python -m tools.bench.soak --help"""
