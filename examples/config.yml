## Settings of gpu-health-exporter. Remove the # from a line to use it. Flags and GPU_HEALTH_* variables
## override this file. Check the file with: gpu-health-exporter --config.check --config.file=config.yml

## Where to serve HTTP. With no host, listen on all addresses.
# web.listen-address: ':9723'

## The file that sets up TLS and logins, in the Prometheus exporter toolkit's format. The value below is an
## example.
# web.config.file: /etc/gpu-health-exporter/web-config.yml

## Time between NVML polls.
# poll.interval: 5s

## The driver counts as hung if an NVML call takes longer than this. A reading is stale after this time plus
## the poll interval.
# poll.timeout: 30s

## Time between a GPU's CUDA probes; 0 turns probes off.
# probe.interval: 5m

## A probe fails if it takes longer than this.
# probe.timeout: 30s

## How long a probe waits to create a context after a process leaves the GPU or a mode changes.
# probe.settle: 60s

## Let probes create contexts on idle exclusive-mode GPUs too. A job that starts during a probe may fail.
# probe.exclusive: false

## Let probes create contexts on GPUs that are in use too, if 2 GiB are free.
# probe.in-use: false

## How long a fault stays, at least, after its last error.
# fault.hold: 10m

## Override an Xid's severity: critical, warning, application or info. The value below is an example.
# xid.severity: {109: critical}

## Override a reason's effect: unavailable, unknown, degraded, busy or notice. The value below is an example.
# condition.effect: {compute_prohibited: notice}

## Override a reason's action: none, configure, investigate, reset, reboot or replace. The last three make a
## GPU unfit for jobs. The value below is an example.
# condition.action: {ecc_uncorrectable: investigate}

## How many GPUs the node should have. Once that many are found, other GPUs on the PCI bus are ignored. The
## value below is an example.
# expect.gpus: 8

## How many NVLinks each GPU should have active. The value below is an example.
# expect.nvlinks: 18

## The compute mode that GPUs should have: default, exclusive_process or prohibited. The value below is an
## example.
# expect.compute-mode: default

## The MIG mode that GPUs should have: enabled or disabled. The value below is an example.
# expect.mig: disabled

## Serve user and process names over HTTP too.
# owners.names: false

## Serve no job id, pod or pid over HTTP, for a site that hides users' jobs from each other.
# owners.hide: false

## The kubelet's pod-resources socket, which says which pod was given which GPU. Needs the kubernetes extra.
## The value below is an example.
# owners.pod-resources: /var/lib/kubelet/pod-resources/kubelet.sock

## The kubelet's folder of links to container logs, used to find each process's pod name. No log is read. The
## value below is an example.
# owners.container-logs: /var/log/containers

## dcgm-exporter's job-mapping folder, which has a file for each GPU, with one job on each line. The value
## below is an example.
# owners.job-mapping-dir: /var/run/gpu-jobs

## Also serve dcgm-exporter's classic names and labels.
# compat.dcgm: false

## The kernel log, or a plain file of its records, read like tail -f.
# kmsg.path: /dev/kmsg

## The host's procfs.
# path.procfs: /proc

## The host's sysfs.
# path.sysfs: /sys

## The folder for the state file, the history, pauses and the control socket. The default is $STATE_DIRECTORY,
## or else /var/lib/gpu-health-exporter if it exists, or else the user's state folder. The value below is an
## example.
# state.dir: /var/lib/gpu-health-exporter

## How long the history keeps an entry. Time while the daemon is stopped does not count.
# history.max-age: 90d

## How large the history may grow before its oldest entries are dropped.
# history.max-size: 50MiB

## The lowest level to log: debug, info, warn or error.
# log.level: info

## The format of the log: logfmt or json.
# log.format: logfmt

## Run on eight simulated GPUs that show typical failures. The real driver is not used.
# demo: false
