# GKE Standard, with the drivers that Google installs. With the GPU Operator, see docs/kubernetes.md.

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
priorityClassQuota: true

gpuOperatorLabel: ""
affinity:
  nodeAffinity:
    requiredDuringSchedulingIgnoredDuringExecution:
      nodeSelectorTerms:
        - matchExpressions:
            - {key: cloud.google.com/gke-accelerator, operator: Exists}

# GKE has no NVIDIA runtime. The pod gets the devices because it is privileged, and the libraries from the host.
runtimeClassName: ""
hostDriverPath: /home/kubernetes/bin/nvidia
