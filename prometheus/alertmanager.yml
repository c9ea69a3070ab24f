# This is an example. No notification is sent until you give the receivers an address.
route:
  receiver: ticket
  # A node gets one notification, even if many of its GPUs have the same problem. The alerts in such a group share their
  # summary, fix and runbook.
  group_by: [alertname, job, instance, reason, effect]
  group_wait: 30s
  group_interval: 5m
  repeat_interval: 24h
  routes:
    - matchers: [severity="critical"]
      receiver: page
      repeat_interval: 4h
    - matchers: [severity="info"]
      receiver: nobody

receivers:
  - name: page
    # webhook_configs:
    #   - url: http://127.0.0.1:5001/page
  - name: ticket
    # webhook_configs:
    #   - url: http://127.0.0.1:5001/ticket
  - name: nobody  # Alerts of severity info appear only in Alertmanager's own list

# The rules already give one alert for each fault. These inhibitions also hide alerts that can wait for the repair.
inhibit_rules:
  # The node is about to be rebooted. That a repair gave up is news, so that ticket is still sent.
  - source_matchers: [alertname="GpuNodeNeedsRepair", severity="critical"]
    target_matchers: [alertname=~"Gpu.*", severity=~"warning|info", stage!="gave_up"]
    equal: [job, instance]
  # The two servers of a redundant Prometheus pair may be one evaluation apart.
  - source_matchers: [scope="gpu", severity="critical"]
    target_matchers: [scope="gpu", severity="warning"]
    equal: [job, instance, gpu, pci_bus_id]
  # A node that has a critical or warning alert needs no info alerts.
  - source_matchers: [alertname=~"Gpu.*", severity=~"critical|warning"]
    target_matchers: [alertname=~"Gpu.*", severity="info"]
    equal: [job, instance]
