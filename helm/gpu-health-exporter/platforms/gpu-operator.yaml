# NVIDIA's GPU Operator 26.7 or later, with its device plugin.
# For an earlier Operator, add --set gpuOperatorLabel=nvidia.com/gpu.deploy.dcgm-exporter

# No image is published, so you must set image.repository to your own.
image:
  repository: ""
clusterChecks: always

# These let the exporter read the kernel log, see MIG instances, and name the pods that use each GPU.
privileged: true
podResources:
  enabled: true
containerLogs:
  enabled: true
priorityClassName: system-node-critical

runtimeClassName: nvidia
gpuOperatorLabel: nvidia.com/gpu.deploy.client
# Leave out nodes that give their GPUs to virtual machines. They have that label too, but no driver for containers.
affinity:
  nodeAffinity:
    requiredDuringSchedulingIgnoredDuringExecution:
      nodeSelectorTerms:
        - matchExpressions:
            - {key: nvidia.com/gpu.deploy.sandbox-validator, operator: DoesNotExist}
