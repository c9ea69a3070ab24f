# This is an example. Put it beside the rule files, or copy the parts that your own config lacks.
global:
  scrape_interval: 15s  # the rules need a scrape and an evaluation at least once a minute
  evaluation_interval: 30s

rule_files:
  - "*.rules.yml"

alerting:
  alertmanagers:
    - static_configs:
        - targets: ["127.0.0.1:9093"]

scrape_configs:
  # Any job name works. The fleet alerts compare the nodes of one job, so give each kind of node its own job.
  - job_name: gpu-health
    static_configs:
      - targets: ["127.0.0.1:9723"]
