# Each symptom on the node "sick", beside the healthy GPU that looks most like it on the node "well".
rule_files: ["../*.rules.yml"]
group_eval_order: [gpu-health-reasons, gpu-health-symptoms, gpu-health-slow-symptoms, gpu-health-exporter, gpu-health-problems, gpu-health-fleet]
evaluation_interval: 1m

tests:
  - name: hardware
    interval: 1m
    input_series:
      - {series: 'gpu_recovery_action{instance="sick", gpu="0"}', values: 3x20}
      - {series: 'gpu_recovery_action{instance="sick", gpu="1"}', values: 9x20}
      - {series: 'gpu_recovery_action{instance="well", gpu="0"}', values: 0x20}

      # The die too hot, both sensors too hot, and a peak that passes.
      - {series: 'gpu_temperature_excess_celsius{instance="sick", gpu="2", sensor="gpu"}', values: 3x20}
      - {series: 'gpu_temperature_excess_celsius{instance="sick", gpu="3", sensor="gpu"}', values: _x18 1x2}
      - {series: 'gpu_temperature_excess_celsius{instance="sick", gpu="3", sensor="memory"}', values: 2x20}
      - {series: 'gpu_temperature_excess_celsius{instance="well", gpu="0", sensor="gpu"}', values: _x15 1x3 stale}

      # Replays that keep coming, a trickle, and one burst.
      - {series: 'gpu_pcie_replays_total{instance="sick", gpu="4"}', values: 0+40x20}
      - {series: 'gpu_pcie_replays_total{instance="well", gpu="0"}', values: 0+10x20}
      - {series: 'gpu_pcie_replays_total{instance="well", gpu="1"}', values: 0x9 5000x10}

      # Errors that keep coming, one recovery, a stray error, and old ones.
      - {series: 'gpu_nvlink_errors_total{instance="sick", gpu="5", error_type="replay"}', values: 0+3x20}
      - {series: 'gpu_nvlink_errors_total{instance="sick", gpu="6", error_type="recovery"}', values: 0 1x19}
      - {series: 'gpu_nvlink_errors_total{instance="sick", gpu="11", error_type="symbol"}', values: 0+3x20}
      - {series: 'gpu_nvlink_errors_total{instance="well", gpu="1", error_type="symbol"}', values: 0 1x19}
      - {series: 'gpu_nvlink_errors_total{instance="well", gpu="0", error_type="replay"}', values: 0 1x19}
      - {series: 'gpu_nvlink_errors_total{instance="well", gpu="0", error_type="recovery"}', values: 4x20}

      - {series: 'gpu_remapped_rows_total{instance="sick", gpu="7", error_type="uncorrected"}', values: 512x20}
      - {series: 'gpu_retired_pages_total{instance="sick", gpu="8", error_type="corrected"}', values: 60x20}
      - {series: 'gpu_retired_pages_total{instance="sick", gpu="8", error_type="uncorrected"}', values: 3x20}
      - {series: 'gpu_remapped_rows_total{instance="well", gpu="0", error_type="uncorrected"}', values: 9x20}
      - {series: 'gpu_retired_pages_total{instance="well", gpu="1", error_type="uncorrected"}', values: 20x20}

      - {series: 'gpu_inforom_valid{instance="sick", gpu="9"}', values: 0x20}
      - {series: 'gpu_inforom_valid{instance="well", gpu="0"}', values: 1x20}

      # Unknown for good, against unknown at start-up and during a pause.
      - {series: 'gpu_state{instance="sick", gpu="10", state="unknown"}', values: 1x20}
      - {series: 'gpu_state{instance="well", gpu="0", state="unknown"}', values: 1 1 0x18}
      - {series: 'gpu_state{instance="paused", gpu="0", state="unknown"}', values: 1x20}
      - {series: 'gpu_node_condition{instance="paused", reason="paused", effect="unknown", action="none"}', values: 1x20}
      - {series: 'gpu_exporter_build_info{instance="well"}', values: 1x20}
    promql_expr_test:
      - expr: &firing count by (alertname, instance, gpu) (ALERTS{alertstate="firing", scope="gpu"})
        eval_time: 4m
        exp_samples: []
      - expr: *firing
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="GpuRecoveryAdvised", instance="sick", gpu="0"}', value: 1}
          - {labels: '{alertname="GpuRecoveryAdvised", instance="sick", gpu="1"}', value: 1}
          - {labels: '{alertname="GpuTooHot", instance="sick", gpu="2"}', value: 1}
          - {labels: '{alertname="GpuTooHot", instance="sick", gpu="3"}', value: 1}
          - {labels: '{alertname="GpuPcieReplays", instance="sick", gpu="4"}', value: 1}
          - {labels: '{alertname="GpuNvlinkErrors", instance="sick", gpu="5"}', value: 1}
          - {labels: '{alertname="GpuNvlinkErrors", instance="sick", gpu="6"}', value: 1}
          - {labels: '{alertname="GpuNvlinkErrors", instance="sick", gpu="11"}', value: 1}
          - {labels: '{alertname="GpuMemoryWorn", instance="sick", gpu="7"}', value: 1}
          - {labels: '{alertname="GpuMemoryWorn", instance="sick", gpu="8"}', value: 1}
          - {labels: '{alertname="GpuInforomCorrupt", instance="sick", gpu="9"}', value: 1}
          - {labels: '{alertname="GpuWithoutVerdict", instance="sick", gpu="10"}', value: 1}
    alert_rule_test:
      - eval_time: 20m
        alertname: GpuTooHot
        exp_alerts:
          - exp_labels: {instance: sick, gpu: "2", reason: too_hot, action: investigate, scope: gpu, severity: warning}
            exp_annotations:
              summary: GPU too hot on sick
              description: The die or memory of GPU 2 is 3 °C above the card's own operating limit.
              fix: &cool Check fans, airflow and the inlet temperature.
              runbook_url: http://sick/docs/runbooks/too_hot.md
          - exp_labels: {instance: sick, gpu: "3", reason: too_hot, action: investigate, scope: gpu, severity: warning}
            exp_annotations:
              summary: GPU too hot on sick
              description: The die or memory of GPU 3 is 2 °C above the card's own operating limit.
              fix: *cool
              runbook_url: http://sick/docs/runbooks/too_hot.md
      - eval_time: 20m
        alertname: GpuPcieReplays
        exp_alerts:
          - exp_labels: {instance: sick, gpu: "4", reason: pcie_replays, action: investigate, scope: gpu, severity: warning}
            exp_annotations:
              summary: PCIe errors on a GPU of sick
              description: GPU 4 has 40 PCIe replays a minute. The link corrupts more packets than it should. Copies slow down, and the GPU may fall off the bus.
              fix: Drain the node, and reseat the card and its riser.
              runbook_url: http://sick/docs/runbooks/pcie_replays.md

  - name: Xids and probes
    interval: 1m
    input_series:
      # The first Xids ever seen: their series begin at 1, so no counter increases.
      - {series: 'gpu_xid_errors_total{instance="sick", gpu="0", pci_bus_id="p0", xid="92", xid_severity="warning"}', values: _x2 1x68}
      - {series: 'gpu_xid_last_timestamp_seconds{instance="sick", gpu="0", pci_bus_id="p0", xid="92"}', values: _x2 100x68}
      - {series: 'gpu_xid_errors_total{instance="sick", gpu="0", pci_bus_id="p0", xid="94", xid_severity="warning"}', values: _x2 1x68}
      - {series: 'gpu_xid_last_timestamp_seconds{instance="sick", gpu="0", pci_bus_id="p0", xid="94"}', values: _x2 100x68}
      - {series: 'gpu_xid_owner_last_timestamp_seconds{instance="sick", gpu="0", pci_bus_id="p0", xid="94", pod_namespace="ml", pod_name="train"}', values: _x2 100x68}
      # Yesterday's Xids, from an exporter that restarts.
      - {series: 'gpu_xid_errors_total{instance="well", gpu="0", xid="94", xid_severity="warning"}', values: 7x4 stale _ 7x63}
      - {series: 'gpu_xid_last_timestamp_seconds{instance="well", gpu="0", xid="94"}', values: -86400x4 stale _ -86400x63}
      - {series: 'gpu_xid_errors_total{instance="well", gpu="0", xid="31", xid_severity="application"}', values: 90x4 stale _ 90x63}

      # Five crashes after the first, against one crash that logs 500 lines.
      - {series: 'gpu_xid_errors_total{instance="sick", gpu="1", pci_bus_id="p1", xid="31", xid_severity="application"}', values: 1+1x5 6x64}
      - {series: 'gpu_xid_errors_total{instance="well", gpu="1", xid="13", xid_severity="application"}', values: 1 200 500x68}
      - {series: 'gpu_xid_last_timestamp_seconds{instance="well", gpu="1", xid="13"}', values: 0 60 120x68}

      # Three failed probes, on any instance, against one, against two, and against a restart.
      - {series: 'gpu_probe_last_failure_timestamp_seconds{instance="sick", gpu="2", mig_uuid="MIG-1"}', values: _ 60x3 300x65}
      - {series: 'gpu_probe_last_failure_timestamp_seconds{instance="sick", gpu="2", mig_uuid="MIG-2"}', values: _x3 180x67}
      - {series: 'gpu_probe_last_failure_timestamp_seconds{instance="well", gpu="2"}', values: _ 60x69}
      - {series: 'gpu_probe_last_failure_timestamp_seconds{instance="well", gpu="3"}', values: -600x4 stale}
      - {series: 'gpu_probe_last_failure_timestamp_seconds{instance="well", gpu="4"}', values: _ 60x3 300x65}
      - {series: 'gpu_exporter_build_info{instance="well"}', values: 1x70}
    promql_expr_test:
      - expr: *firing
        eval_time: 3m
        exp_samples: []
      - expr: *firing
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="GpuXidWarning", instance="sick", gpu="0"}', value: 1}
          - {labels: '{alertname="GpuXidRepeating", instance="sick", gpu="1"}', value: 1}
          - {labels: '{alertname="GpuProbesFlaky", instance="sick", gpu="2"}', value: 1}
      - expr: ALERTS or last_over_time(ALERTS{instance="well"}[2h])
        eval_time: 70m
        exp_samples: []
    alert_rule_test:
      - eval_time: 20m
        alertname: GpuXidWarning
        exp_alerts:
          - exp_labels: {instance: sick, gpu: "0", pci_bus_id: p0, reason: xid_warning, action: investigate, scope: gpu, severity: warning}
            exp_annotations:
              summary: GPU error logged on sick
              description: >-
                GPU 0 logged an error within the last hour, and still takes work.
                Xid 92: Correctable ECC errors arriving unusually fast.
                Xid 94: Memory error confined to one application. It hit pod ml/train.
              fix: Read the Xid's line in the kernel log, and look its number up in the runbook.
              runbook_url: http://sick/docs/runbooks/xid_warning.md
      - eval_time: 20m
        alertname: GpuXidRepeating
        exp_alerts:
          - exp_labels: {instance: sick, gpu: "1", pci_bus_id: p1, reason: xid_repeating, action: investigate, scope: gpu, severity: warning}
            exp_annotations:
              summary: A GPU error keeps repeating on sick
              description: >-
                GPU 1 logged the same error five times or more within an hour. The cause is a bug in a job, or the card.
                Xid 31: Access to an unmapped GPU address.
              fix: If the kernel log names one program, tell its owner. If it names several, test the GPU.
              runbook_url: http://sick/docs/runbooks/xid_repeating.md

  - name: holders
    interval: 1m
    input_series:
      - {series: 'gpu_condition{instance="sick", gpu="0", pci_bus_id="p0", reason="exclusive_held", effect="busy", action="none"}', values: 1x60}
      - {series: 'gpu_condition{instance="sick", gpu="0", pci_bus_id="p0", reason="memory_full", effect="busy", action="none"}', values: 1x60}
      - {series: 'gpu_utilization_ratio{instance="sick", gpu="0", pci_bus_id="p0"}', values: 0x60}
      - {series: 'gpu_owner_processes{instance="sick", gpu="0", pci_bus_id="p0", slurm_job="77", user="ada", process="python"}', values: 1x60}
      - {series: 'gpu_allocation_info{instance="sick", gpu="0", pci_bus_id="p0", slurm_job="78"}', values: 1x60}
      # One idle MIG instance, beside one that works.
      - {series: 'gpu_mig_condition{instance="sick", gpu="1", pci_bus_id="p1", mig_uuid="MIG-1", reason="memory_full", effect="busy", action="none"}', values: 1x60}
      - {series: 'gpu_mig_condition{instance="sick", gpu="1", pci_bus_id="p1", mig_uuid="MIG-2", reason="memory_full", effect="busy", action="none"}', values: 1x60}
      - {series: 'gpu_mig_graphics_activity_ratio{instance="sick", gpu="1", pci_bus_id="p1", mig_uuid="MIG-1"}', values: 0x60}
      - {series: 'gpu_mig_graphics_activity_ratio{instance="sick", gpu="1", pci_bus_id="p1", mig_uuid="MIG-2"}', values: 0.9x60}
      - {series: 'gpu_owner_processes{instance="sick", gpu="1", pci_bus_id="p1", pod_uid="u1", pod_namespace="ml", pod_name="notebook"}', values: 2x60}
      - {series: 'gpu_allocation_info{instance="sick", gpu="1", pci_bus_id="p1", mig_uuid="MIG-1", pod_namespace="ml", pod_name="notebook"}', values: 1x60}
      - {series: 'gpu_allocation_info{instance="sick", gpu="1", pci_bus_id="p1", mig_uuid="MIG-2", pod_namespace="ml", pod_name="train"}', values: 1x60}
      # Holders that work now and then, or can't be measured; and a GPU that is merely idle.
      - {series: 'gpu_condition{instance="well", gpu="0", reason="exclusive_held", effect="busy", action="none"}', values: 1x60}
      - {series: 'gpu_utilization_ratio{instance="well", gpu="0"}', values: 0x29 0.4 0x29}
      - {series: 'gpu_condition{instance="well", gpu="2", reason="memory_full", effect="busy", action="none"}', values: 1x60}
      - {series: 'gpu_condition{instance="well", gpu="3", reason="exclusive_mode", effect="notice", action="none"}', values: 1x60}
      - {series: 'gpu_utilization_ratio{instance="well", gpu="3"}', values: 0x60}
      # A GPU that qualify is testing does not count as occupied and idle, whatever its load reads.
      - {series: 'gpu_condition{instance="well", gpu="4", reason="qualifying", effect="busy", action="none"}', values: 1x60}
      - {series: 'gpu_utilization_ratio{instance="well", gpu="4"}', values: 0x60}
      - {series: 'gpu_exporter_build_info{instance="well"}', values: 1x60}
    promql_expr_test:
      - expr: *firing
        eval_time: 59m
        exp_samples: []
      - expr: *firing
        eval_time: 60m
        exp_samples:
          - {labels: '{alertname="GpuHolderStuck", instance="sick", gpu="0"}', value: 1}
          - {labels: '{alertname="GpuHolderStuck", instance="sick", gpu="1"}', value: 1}
    alert_rule_test:
      - eval_time: 60m
        alertname: GpuHolderStuck
        exp_alerts:
          - exp_labels: {instance: sick, gpu: "0", pci_bus_id: p0, reason: stuck_holder, action: investigate, scope: gpu, severity: info}
            exp_annotations:
              summary: GPU occupied but idle on sick
              description: >-
                GPU 0 has done no work for an hour.
                Other processes are refused, because the GPU is in exclusive mode or its memory is full.
                On the GPU: 1 process(es) named python of user ada in Slurm job 77. Allocated to Slurm job 78.
              fix: &fix Ignore a model server that waits for requests. Otherwise ask the owner, then end the job or process.
              runbook_url: http://sick/docs/runbooks/stuck_holder.md
          - exp_labels: {instance: sick, gpu: "1", pci_bus_id: p1, reason: stuck_holder, action: investigate, scope: gpu, severity: info}
            exp_annotations:
              summary: GPU occupied but idle on sick
              description: >-
                GPU 1 has done no work for an hour.
                Other processes are refused, because the GPU is in exclusive mode or its memory is full.
                Idle instance: MIG-1. On the GPU: 2 process(es) in pod ml/notebook. Allocated to pod ml/notebook.
              fix: *fix
              runbook_url: http://sick/docs/runbooks/stuck_holder.md

  - name: idle GPUs without a proof
    interval: 1m
    input_series:
      # An old proof, however young the exporter; none at all; and one instance of two.
      - {series: 'process_start_time_seconds{instance="sick"}', values: 0x30}
      - {series: 'gpu_processes{instance="sick", gpu="0"}', values: 0x30}
      - {series: 'gpu_last_proof_timestamp_seconds{instance="sick", gpu="0"}', values: -90000x30}
      - {series: 'process_start_time_seconds{instance="never"}', values: -90000x30}
      - {series: 'gpu_processes{instance="never", gpu="0"}', values: 0x30}
      - {series: 'gpu_processes{instance="sick", gpu="1"}', values: 1x30}
      - {series: 'gpu_mig_processes{instance="sick", gpu="1", mig_uuid="MIG-1"}', values: 1x30}
      - {series: 'gpu_mig_processes{instance="sick", gpu="1", mig_uuid="MIG-2"}', values: 0x30}
      - {series: 'gpu_last_proof_timestamp_seconds{instance="sick", gpu="1", mig_uuid="MIG-2"}', values: -90000x30}
      # A recent proof, a long job, proven instances, an unseen holder, a young exporter, and a blind one.
      - {series: 'gpu_processes{instance="well", gpu="0"}', values: 0x30}
      - {series: 'gpu_last_proof_timestamp_seconds{instance="well", gpu="0"}', values: -80000x30}
      - {series: 'gpu_processes{instance="well", gpu="1"}', values: 1x30}
      - {series: 'gpu_last_proof_timestamp_seconds{instance="well", gpu="1"}', values: -90000x30}
      - {series: 'gpu_processes{instance="well", gpu="2"}', values: 0x30}
      - {series: 'gpu_mig_processes{instance="well", gpu="2", mig_uuid="MIG-3"}', values: 0x30}
      - {series: 'gpu_last_proof_timestamp_seconds{instance="well", gpu="2", mig_uuid="MIG-3"}', values: 0x30}
      - {series: 'gpu_processes{instance="well", gpu="3"}', values: 0x30}
      - {series: 'gpu_condition{instance="well", gpu="3", reason="exclusive_held", effect="busy", action="none"}', values: 1x30}
      - {series: 'gpu_processes{instance="young", gpu="0"}', values: 0x30}
      - {series: 'process_start_time_seconds{instance="young"}', values: 0x30}
      - {series: 'gpu_processes{instance="blind", gpu="0"}', values: 0x30}
      - {series: 'gpu_exporter_sees_host_processes{instance="blind"}', values: 0x30}
    promql_expr_test:
      - expr: *firing
        eval_time: 29m
        exp_samples: []
      - expr: *firing
        eval_time: 30m
        exp_samples:
          - {labels: '{alertname="GpuUnproven", instance="sick", gpu="0"}', value: 1}
          - {labels: '{alertname="GpuUnproven", instance="sick", gpu="1"}', value: 1}
          - {labels: '{alertname="GpuUnproven", instance="never", gpu="0"}', value: 1}
