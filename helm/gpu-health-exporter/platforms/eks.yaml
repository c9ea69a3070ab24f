# EKS with Amazon's NVIDIA images, AL2023 or Bottlerocket. With the GPU Operator, use gpu-operator.yaml instead.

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

# The NVIDIA runtime is the default on both images. On Bottlerocket it gives no GPU to a container without SYS_ADMIN, so
# the capability is added in case you turn privileged off.
runtimeClassName: ""
securityContext:
  capabilities:
    add: [SYS_ADMIN]

# No single label marks every GPU node, so a node needs only one of these labels.
gpuOperatorLabel: ""
affinity:
  nodeAffinity:
    requiredDuringSchedulingIgnoredDuringExecution:
      nodeSelectorTerms:
        # AL2023 sets this label from Kubernetes 1.35 on. Set it yourself on any node that the other terms miss.
        - matchExpressions:
            - {key: nvidia.com/gpu.present, operator: In, values: ["true"]}
        - matchExpressions:
            - {key: karpenter.k8s.aws/instance-gpu-manufacturer, operator: In, values: [nvidia]}
        # The labels of a managed node group give only its instance type.
        - matchExpressions:
            - key: node.kubernetes.io/instance-type
              operator: In
              values: [
                g4dn.xlarge, g4dn.2xlarge, g4dn.4xlarge, g4dn.8xlarge, g4dn.12xlarge, g4dn.16xlarge, g4dn.metal,
                g5.xlarge, g5.2xlarge, g5.4xlarge, g5.8xlarge, g5.12xlarge, g5.16xlarge, g5.24xlarge,
                g5.48xlarge, g5g.xlarge, g5g.2xlarge, g5g.4xlarge, g5g.8xlarge, g5g.16xlarge, g5g.metal,
                g6.xlarge, g6.2xlarge, g6.4xlarge, g6.8xlarge, g6.12xlarge, g6.16xlarge, g6.24xlarge,
                g6.48xlarge, g6e.xlarge, g6e.2xlarge, g6e.4xlarge, g6e.8xlarge, g6e.12xlarge, g6e.16xlarge,
                g6e.24xlarge, g6e.48xlarge, g6f.large, g6f.xlarge, g6f.2xlarge, g6f.4xlarge, gr6.4xlarge,
                gr6.8xlarge, gr6f.4xlarge, g7.2xlarge, g7.4xlarge, g7.8xlarge, g7.12xlarge, g7.24xlarge,
                g7.48xlarge, g7.metal, g7e.2xlarge, g7e.4xlarge, g7e.8xlarge, g7e.12xlarge, g7e.24xlarge,
                g7e.48xlarge, p3.2xlarge, p3.8xlarge, p3.16xlarge, p3dn.24xlarge, p4d.24xlarge, p4de.24xlarge,
                p5.4xlarge, p5.48xlarge, p5e.48xlarge, p5en.48xlarge, p6-b200.48xlarge, p6-b300.48xlarge,
                p6e-gb200.36xlarge, p7-rubin.48xlarge, p7-verarubin.88xlarge
              ]
