# For the demo in compose.yaml, whose faults come and go faster than real ones.
global:
  scrape_interval: 5s
  evaluation_interval: 5s

rule_files:
  - /etc/prometheus/rules/*.rules.yml
  - runbooks.rules.yml

alerting:
  alertmanagers:
    - static_configs:
        - targets: [alertmanager:9093]

scrape_configs:
  - job_name: gpu-health
    static_configs:
      - targets: [exporter:9723]
