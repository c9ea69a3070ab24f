"""What the exporter costs, beside nvitop-exporter: python -m bench.cost"""
