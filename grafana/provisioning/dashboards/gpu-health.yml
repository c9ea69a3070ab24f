apiVersion: 1
providers:
  - name: gpu-health-exporter
    type: file
    folder: GPU health
    options:
      path: /etc/grafana/dashboards/gpu-health # a copy of grafana/dashboards
