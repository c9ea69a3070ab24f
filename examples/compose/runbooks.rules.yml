# Prometheus knows the exporter as exporter:9723, which a browser outside Compose's network can't resolve.
groups:
  - name: gpu-health-runbooks
    rules:
      - record: gpu:runbook_base
        expr: vector(1)
        labels: {url: "http://127.0.0.1:9723/"}
