"""What the exporter costs, beside nvitop-exporter: python -m tools.bench.cost"""
