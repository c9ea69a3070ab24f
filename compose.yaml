# The demo on eight simulated GPUs, with its alerts and dashboards: docker compose up --build
# Nothing here asks for a login, so every port is published on loopback only.
name: gpu-health-demo

services:
  exporter:
    build: .
    command: [--demo]
    ports: ["127.0.0.1:9723:9723"]

  prometheus:
    image: prom/prometheus:v3.5.3
    command:
      - --config.file=/etc/prometheus/prometheus.yml
      - --storage.tsdb.path=/prometheus
      - --web.external-url=http://127.0.0.1:9090 # for the links in alerts
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./examples/compose/prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ./examples/compose/runbooks.rules.yml:/etc/prometheus/runbooks.rules.yml:ro
      - ./prometheus:/etc/prometheus/rules:ro

  alertmanager:
    image: prom/alertmanager:v0.28.1
    command:
      - --config.file=/etc/alertmanager/alertmanager.yml
      - --storage.path=/alertmanager
      - --cluster.listen-address=
    ports: ["127.0.0.1:9093:9093"]
    volumes:
      - ./prometheus/alertmanager.yml:/etc/alertmanager/alertmanager.yml:ro

  grafana:
    image: grafana/grafana:12.4.10
    environment:
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_BASIC_ENABLED: "false"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/gpu-health/fleet.json
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./grafana/dashboards:/etc/grafana/dashboards/gpu-health:ro
      - ./grafana/provisioning/dashboards:/etc/grafana/provisioning/dashboards:ro
      - ./grafana/provisioning/datasources:/etc/grafana/provisioning/datasources:ro
