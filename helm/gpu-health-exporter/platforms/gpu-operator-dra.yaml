# NVIDIA's GPU Operator 26.7 or later in DRA mode, on Kubernetes 1.34 or later.
# Install it in the Operator's namespace, which has the label that admin access needs.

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

# The claim brings the GPUs and the driver's libraries, so no NVIDIA runtime is needed.
dra:
  enabled: true
runtimeClassName: ""
gpuOperatorLabel: nvidia.com/gpu.deploy.dcgm-exporter-dra
