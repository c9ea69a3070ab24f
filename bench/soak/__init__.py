"""The endurance soak: python -m bench.soak --help"""
