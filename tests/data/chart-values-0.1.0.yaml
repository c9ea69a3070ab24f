# No image is published: build the Dockerfile and push it where your nodes can pull.
image:
  repository: gpu-health-exporter
  tag: "" # default: the chart's appVersion
  pullPolicy: IfNotPresent
imagePullSecrets: []

# The exporter's settings, as in its config file. The chart itself sets web.*, state.dir and
# owners.pod-resources.
config: {}
#  expect:
#    gpus: 8

port: 9723

# Also serves on this port of each node's 127.0.0.1, for the node-problem-detector plugin; 0 is off.
# The cluster's network plugin must support host ports on loopback.
hostPort: 0

# A Secret whose key web-config.yml turns on TLS or logins. Its other keys appear beside that file,
# so it can name them by relative path. Give serviceMonitor.endpoint the client's side.
webConfigSecret: ""

# Runs the container privileged, as root. Nothing less lets a pod read the kernel log or see
# every MIG instance, so MIG nodes need it.
privileged: false

# Shows the host's processes. Without it, GPUs have no owners.
hostPID: true

# Pod names and namespaces as owners, from the kubelet. Its socket is root's alone, so this runs
# the container as root, with no capabilities.
podResources:
  enabled: false
  hostPath: /var/lib/kubelet/pod-resources

# Faults, counts and pauses are kept here on each node, so that they outlast the pod.
# The pod takes over the whole folder, so its name must begin with gpu-health-exporter.
stateHostPath: /var/lib/gpu-health-exporter

# Use "" where the NVIDIA runtime is the nodes' default and has no RuntimeClass.
runtimeClassName: nvidia

# The pods run where this label is "true". The GPU Operator changes it before a driver upgrade or a
# MIG change, which the exporter's open handles would block.
#   Operator 26.7 and later   nvidia.com/gpu.deploy.client
#   earlier                   nvidia.com/gpu.deploy.dcgm-exporter
#   no Operator               "", and choose the GPU nodes with nodeSelector or affinity
gpuOperatorLabel: nvidia.com/gpu.deploy.client
nodeSelector: {}
affinity: {}

# A node that was tainted for being sick is the one that most needs watching.
tolerations:
  - operator: Exists
priorityClassName: ""

# No limits: a throttled probe can time out, and one past a memory limit takes the exporter with it.
resources:
  requests:
    cpu: 20m
    memory: 192Mi

podAnnotations: {}
podLabels: {}
env: []

# These two need the Prometheus Operator. labels must match what your Prometheus selects.
serviceMonitor:
  enabled: false
  labels: {}
  # Fields of the ServiceMonitor's endpoint, such as scheme, tlsConfig and basicAuth.
  endpoint:
    interval: 15s
prometheusRule:
  enabled: false
  labels: {}

# One ConfigMap a dashboard, labelled for Grafana's sidecar.
dashboards:
  enabled: false
  labels:
    grafana_dashboard: "1"
  annotations: {}
