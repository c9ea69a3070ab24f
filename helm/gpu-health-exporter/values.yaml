# platforms/ has what the GPU Operator, GKE and EKS need on top of these; see docs/kubernetes.md.

# No image is published: build the Dockerfile, push it where your nodes can pull, and name it here.
# The default name works only for an image that you loaded onto each node yourself.
image:
  repository: gpu-health-exporter
  tag: "" # default: the chart's appVersion
  digest: "" # sha256:..., which decides over the tag
  pullPolicy: IfNotPresent
imagePullSecrets: []

# When Helm asks the cluster whether the pods can start, and refuses if they can't: install, always
# or never. It needs to read nodes, namespaces and the cluster's classes. The platforms' files say always.
clusterChecks: never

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

# Runs the container privileged, as root. Nothing less lets a pod read the kernel log, or see
# every MIG instance where the NVIDIA runtime uses CDI.
privileged: false

# Merged over the container's own security context, which drops every capability.
# Short of privileged, Bottlerocket needs SYS_ADMIN, and so does MIG under the NVIDIA runtime's legacy
# mode. The runtime only looks that it is allowed, so the exporter needn't be root to have it.
securityContext: {}
#  capabilities:
#    add: [SYS_ADMIN]

# Shows the host's processes. Without it, GPUs have no owners.
hostPID: true

# Pod names and namespaces as owners, from the kubelet. Its socket is root's alone, so this runs
# the container as root, with no capabilities.
podResources:
  enabled: false
  hostPath: /var/lib/kubelet/pod-resources

# Names the pod of each process, as on a time-sliced GPU, from the names of the kubelet's links to
# container logs. The logs themselves are elsewhere, and stay out of the pod's reach.
containerLogs:
  enabled: false
  hostPath: /var/log/containers

# Faults, counts and pauses are kept here on each node, so that they outlast the pod.
# The pod takes over the whole folder, so its name must begin with gpu-health-exporter.
stateHostPath: /var/lib/gpu-health-exporter

# Use "" where the NVIDIA runtime is the nodes' default and has no RuntimeClass.
runtimeClassName: nvidia

# Where no runtime brings the driver's libraries: the host's folder that holds its lib64/ and bin/.
# It needs privileged, which brings the devices.
hostDriverPath: ""

# Gets the GPUs from a DRA driver, by a claim with admin access, which takes none from the jobs.
# The namespace needs the label resource.kubernetes.io/admin-access=true.
dra:
  enabled: false
  deviceClassName: gpu.nvidia.com

# Claims of your own, as in a pod's spec. The exporter's container gets each of them.
resourceClaims: []
#  - name: gpus
#    resourceClaimTemplateName: all-gpus

# The pods run where this label is "true". The GPU Operator changes it before a driver upgrade or a
# MIG change, which the exporter's open handles would block.
#   Operator 26.7 and later   nvidia.com/gpu.deploy.client
#   earlier                   nvidia.com/gpu.deploy.dcgm-exporter
#   Operator in DRA mode      nvidia.com/gpu.deploy.dcgm-exporter-dra
#   no Operator               "", and choose the GPU nodes with nodeSelector or affinity
gpuOperatorLabel: nvidia.com/gpu.deploy.client
nodeSelector: {}
affinity: {}

# A node that was tainted for being sick is the one that most needs watching.
tolerations:
  - operator: Exists

# With system-node-critical, a full node makes room for the pod and never evicts it.
priorityClassName: ""
# Adds a ResourceQuota for that class and the controller's, without which GKE admits system-* pods only to kube-system.
priorityClassQuota: false

# No limits: one on CPU delays the verdict on a hung GPU, and a probe past one on memory takes the exporter with it.
resources:
  requests:
    cpu: 20m
    memory: 192Mi

podAnnotations: {}
podLabels: {}

# For the exporter's container, as in a pod's spec. A variable here replaces the chart's of that name.
env: []
extraVolumes: []
extraVolumeMounts: []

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
  # Where alerts and dashboards find docs/runbooks/: an Ingress to the exporter, or a copy of the repository.
  # The default is the Service's address, which opens only where the cluster's names resolve.
  runbookBase: ""
  # Names of alerts to leave out, from docs/reference/alerts.md.
  disabledAlerts: []

# One ConfigMap a dashboard, labelled for Grafana's sidecar.
dashboards:
  enabled: false
  labels:
    grafana_dashboard: "1"
  annotations: {}

# One small Deployment that gives each GPU node a condition and Events: see docs/controller.md.
controller:
  enabled: false
  # Logs and counts what it would do. It then gets no right to write.
  dryRun: false
  taint:
    # Keeps new pods off a node while a GPU is unavailable. Let the GPU Operator's pods tolerate the key first.
    enabled: false
    # The most GPU nodes to taint; always at least one.
    limit: 10%
    key: gpu-health-exporter/unavailable
  # How it reaches exporters that have a webConfigSecret. caKey to loginKey name keys of this Secret.
  client:
    scheme: "" # http or https
    serverName: "" # in the exporters' certificate
    secret: ""
    caKey: ""
    certKey: ""
    keyKey: ""
    loginKey: "" # it holds user:password
  # More flags of gpu-health-exporter kubernetes.
  args: []
  replicas: 1
  resources:
    requests:
      cpu: 250m
      memory: 160Mi
  nodeSelector: {}
  affinity: {}
  tolerations: []
  priorityClassName: ""
  podAnnotations: {}
  podLabels: {}
