# For the fleet dashboard's states over time. Summing hours of gpu_state itself takes seconds on a large fleet.
groups:
  - name: gpu-health-dashboards
    rules:
      - record: job:gpu_state:sum
        expr: sum by (job, state) (gpu_state)
