# The files in platforms/ add what the GPU Operator, GKE and EKS need. See docs/kubernetes.md.

# No image is published: build the Dockerfile, push it to a registry that your nodes can reach, and name it here.
# The default name works only for an image that you loaded onto each node yourself.
image:
  repository: gpu-health-exporter
  tag: "" # default: the chart's appVersion
  digest: "" # sha256:..., which overrides the tag
  pullPolicy: IfNotPresent
imagePullSecrets: []

# When Helm checks that the pods can start on the cluster, and refuses if they can't: install, always or never. The
# check reads nodes, namespaces and the cluster's classes. The files in platforms/ set always.
clusterChecks: never

# The exporter's settings, as in its config file. The chart itself sets web.*, state.dir and
# owners.pod-resources.
config: {}
#  expect:
#    gpus: 8

port: 9723

# The exporter also listens on this port of each node's 127.0.0.1, for the node-problem-detector plugin. 0 is off.
# The cluster's network plugin must support host ports on loopback.
hostPort: 0

# The name of a Secret whose key web-config.yml turns on TLS or logins. The Secret's other keys appear as files beside
# it, so web-config.yml can name them by relative path. Put the client's settings in serviceMonitor.endpoint.
webConfigSecret: ""

# Runs the container privileged, as root. Only a privileged pod can read the kernel log, or see every MIG instance where
# the NVIDIA runtime uses CDI.
privileged: false

# This is merged over the container's own security context, which drops every capability. Without privileged,
# Bottlerocket needs SYS_ADMIN, and so does MIG in the NVIDIA runtime's legacy mode. The runtime checks only that the
# capability is allowed, so the exporter need not run as root.
securityContext: {}
#  capabilities:
#    add: [SYS_ADMIN]

# Lets the exporter see the host's processes. Without this, it can't say who uses a GPU.
hostPID: true

# Asks the kubelet for the name and namespace of the pod that has each GPU. Only root can open the kubelet's socket, so
# the container then runs as root, with no capabilities.
podResources:
  enabled: false
  hostPath: /var/lib/kubelet/pod-resources

# Finds the pod of each process, for example on a time-sliced GPU, from the names of the kubelet's links to container
# logs. The logs themselves are in another folder, which the exporter can't read.
containerLogs:
  enabled: false
  hostPath: /var/log/containers

# The folder on each node where faults, counts and pauses are stored, so that they survive a new pod. The pod takes
# ownership of the whole folder, so the folder's name must begin with gpu-health-exporter.
stateHostPath: /var/lib/gpu-health-exporter

# Use "" where the NVIDIA runtime is the nodes' default and has no RuntimeClass.
runtimeClassName: nvidia

# The host's folder that holds the driver's lib64/ and bin/. Set it where no runtime provides the driver's libraries. It
# needs privileged=true, which provides the devices.
hostDriverPath: ""

# Gets the GPUs from a DRA driver. The claim uses admin access, so it takes no GPU away from the jobs.
# The namespace needs the label resource.kubernetes.io/admin-access=true.
dra:
  enabled: false
  deviceClassName: gpu.nvidia.com

# Claims of your own, as in a pod's spec. The exporter's container gets each of them.
resourceClaims: []
#  - name: gpus
#    resourceClaimTemplateName: all-gpus

# The pods run on the nodes where this label is "true". The GPU Operator changes the label to stop the pod before a
# driver upgrade or a MIG change, which the exporter's open handles would block.
#   Operator 26.7 and later   nvidia.com/gpu.deploy.client
#   earlier                   nvidia.com/gpu.deploy.dcgm-exporter
#   Operator in DRA mode      nvidia.com/gpu.deploy.dcgm-exporter-dra
#   no Operator               "", and choose the GPU nodes with nodeSelector or affinity
gpuOperatorLabel: nvidia.com/gpu.deploy.client
nodeSelector: {}
affinity: {}

# The pods tolerate taints, because a node that was tainted for a fault most needs to be watched.
tolerations:
  - operator: Exists

# With system-node-critical, a full node makes room for the pod and never evicts it.
priorityClassName: ""
# Adds a ResourceQuota for that class and for the controller's class. Without a quota, GKE admits pods of a system-*
# class only to kube-system.
priorityClassQuota: false

# There are no limits. A CPU limit delays the verdict on a hung GPU, and a probe that exceeds a memory limit gets the
# exporter killed too.
resources:
  requests:
    cpu: 20m
    memory: 192Mi

podAnnotations: {}
podLabels: {}

# Extras for the exporter's container, as in a pod's spec. A variable here replaces the chart's variable of that name.
env: []
extraVolumes: []
extraVolumeMounts: []

# serviceMonitor and prometheusRule need the Prometheus Operator. Their labels must match what your Prometheus selects.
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

# Installs each dashboard as a ConfigMap, labelled for Grafana's sidecar.
dashboards:
  enabled: false
  labels:
    grafana_dashboard: "1"
  annotations: {}

# One small Deployment that gives each GPU node a condition and Events: see docs/controller.md.
controller:
  enabled: false
  # The controller only logs and counts what it would do, and gets no permission to write.
  dryRun: false
  taint:
    # Keeps new pods off a node while a GPU is unavailable. First give the GPU Operator's pods a toleration for the key.
    enabled: false
    # The most GPU nodes that may be tainted at once. One node is always allowed.
    limit: 10%
    key: gpu-health-exporter/unavailable
  # How the controller reaches exporters that have a webConfigSecret. caKey, certKey, keyKey and loginKey name keys of
  # the Secret that is given here.
  client:
    scheme: "" # http or https
    serverName: "" # the name in the exporters' certificate
    secret: ""
    caKey: ""
    certKey: ""
    keyKey: ""
    loginKey: "" # the key that holds user:password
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
