# NVIDIA's GPU Operator 26.7 or later, with its device plugin.
# For an earlier one, add --set gpuOperatorLabel=nvidia.com/gpu.deploy.dcgm-exporter

# No image is published, so the install asks for yours.
image:
  repository: ""
clusterChecks: always

# For the kernel log and MIG instances, and for pods' names as owners.
privileged: true
podResources:
  enabled: true
containerLogs:
  enabled: true
priorityClassName: system-node-critical

runtimeClassName: nvidia
gpuOperatorLabel: nvidia.com/gpu.deploy.client
# Nodes that give their GPUs to virtual machines have that label too, and no driver for containers.
affinity:
  nodeAffinity:
    requiredDuringSchedulingIgnoredDuringExecution:
      nodeSelectorTerms:
        - matchExpressions:
            - {key: nvidia.com/gpu.deploy.sandbox-validator, operator: DoesNotExist}
