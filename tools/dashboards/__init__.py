"""The source of the dashboards in grafana/dashboards. `python -m tools.dashboards.generate` writes them."""
