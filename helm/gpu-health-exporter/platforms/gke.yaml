# GKE Standard, with the drivers that Google installs. With the GPU Operator, see docs/kubernetes.md.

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
priorityClassQuota: true

gpuOperatorLabel: ""
affinity:
  nodeAffinity:
    requiredDuringSchedulingIgnoredDuringExecution:
      nodeSelectorTerms:
        - matchExpressions:
            - {key: cloud.google.com/gke-accelerator, operator: Exists}

# GKE has no NVIDIA runtime. The devices come with being privileged, and the libraries from the host.
runtimeClassName: ""
hostDriverPath: /home/kubernetes/bin/nvidia
