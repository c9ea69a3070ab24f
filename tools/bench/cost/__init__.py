"""Compares the exporter's CPU, memory and response times with nvitop-exporter's. `make bench` runs this."""
