# NVIDIA's GPU Operator 26.7 or later in DRA mode, on Kubernetes 1.34 or later.
# Install the chart in the Operator's namespace, which has the label that admin access needs.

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

# The claim brings the GPUs and the driver's libraries, so no NVIDIA runtime is needed.
dra:
  enabled: true
runtimeClassName: ""
gpuOperatorLabel: nvidia.com/gpu.deploy.dcgm-exporter-dra
