## Settings of gpu-health-exporter. Take the # off a line to set it. Flags and GPU_HEALTH_* variables win
## over this file. Check it with: gpu-health-exporter --config.check --config.file=config.yml

## Where to serve HTTP. Without a host, on all addresses.
# web.listen-address: ':9723'

## TLS and logins, in the Prometheus exporter toolkit's format. The value below is an example.
# web.config.file: /etc/gpu-health-exporter/web-config.yml

## Time between NVML polls.
# poll.interval: 5s

## An NVML call that takes longer is a hung driver. A reading is stale after this plus the interval.
# poll.timeout: 30s

## Time between a GPU's CUDA probes; 0 turns probes off.
# probe.interval: 5m

## A probe that takes longer has failed.
# probe.timeout: 30s

## No context is made this soon after a process left or a mode changed.
# probe.settle: 60s

## Make contexts on idle exclusive-mode GPUs too. A job that starts in that instant will fail.
# probe.exclusive: false

## Make contexts on GPUs in use too, if 2 GiB are free.
# probe.in-use: false

## The least time for which a fault holds.
# fault.hold: 10m

## Your own severity for an Xid: critical, warning, application or info. The value below is an example.
# xid.severity: {109: critical}

## Your own effect for a reason: unavailable, unknown, degraded, busy or notice. The value below is an
## example.
# condition.effect: {compute_prohibited: notice}

## Your own action for a reason: none, configure, investigate, reset, reboot or replace. The last three make a
## GPU unfit for jobs. The value below is an example.
# condition.action: {ecc_uncorrectable: investigate}

## How many GPUs the node has. Once that is met, others on the PCI bus are ignored. The value below is an
## example.
# expect.gpus: 8

## How many NVLinks each GPU should have up. The value below is an example.
# expect.nvlinks: 18

## The compute mode that GPUs should have: default, exclusive_process or prohibited. The value below is an
## example.
# expect.compute-mode: default

## The MIG mode that GPUs should have: enabled or disabled. The value below is an example.
# expect.mig: disabled

## Serve user and process names over HTTP too.
# owners.names: false

## The kubelet's pod-resources socket, for which pod was given which GPU. It needs the kubernetes extra. The
## value below is an example.
# owners.pod-resources: /var/lib/kubelet/pod-resources/kubelet.sock

## The kubelet's folder of links to container logs, for the name of each process's pod. No log is read. The
## value below is an example.
# owners.container-logs: /var/log/containers

## dcgm-exporter's job-mapping folder: a file for each GPU, a job on each line. The value below is an example.
# owners.job-mapping-dir: /var/run/gpu-jobs

## Also serve dcgm-exporter's classic names and labels.
# compat.dcgm: false

## The kernel log, or a plain file of its records, followed as it grows.
# kmsg.path: /dev/kmsg

## The host's procfs.
# path.procfs: /proc

## The host's sysfs.
# path.sysfs: /sys

## For the state file, the history, pauses and the control socket. By default $STATE_DIRECTORY, else
## /var/lib/gpu-health-exporter where it exists, else the user's state folder. The value below is an example.
# state.dir: /var/lib/gpu-health-exporter

## How long the history keeps an entry, in time that the daemon has run.
# history.max-age: 90d

## How large the history may grow before its oldest entries are dropped.
# history.max-size: 50MiB

## debug, info, warn or error.
# log.level: info

## logfmt or json.
# log.format: logfmt

## Run on eight simulated GPUs that act out failures, and never on the real driver.
# demo: false
