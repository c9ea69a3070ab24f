# Any base image with Python 3.10 or later and glibc works. The image needs no CUDA, because the NVIDIA container
# runtime mounts the host's driver libraries.
ARG BASE=python:3.13-slim

FROM ${BASE} AS build
WORKDIR /src
COPY packaging/locks/build.txt packaging/locks/image.txt locks/
# The lock files list every dependency, so --no-deps is safe. Without it, an older pip may ignore a pinned version and
# choose a newer release.
RUN python3 -m venv /builder \
    && /builder/bin/pip install --no-cache-dir --no-deps --require-hashes --only-binary :all: -r locks/build.txt \
    && python3 -m venv /opt/gpu-health-exporter \
    && /opt/gpu-health-exporter/bin/pip install --no-cache-dir --no-deps --require-hashes --only-binary :all: -r locks/image.txt
COPY pyproject.toml README.md LICEN[CS]E* ./
COPY docs/runbooks docs/runbooks
COPY exporter exporter
# Because of --no-index, this step fails if the lock file lacks a package that the project or its extras need.
RUN /builder/bin/hatchling build --target wheel \
    && /opt/gpu-health-exporter/bin/pip install --no-cache-dir --no-index "$(echo dist/*.whl)[controller,kubernetes]" \
    && /opt/gpu-health-exporter/bin/pip uninstall --yes pip setuptools

FROM ${BASE}
# `make generate` writes these labels.
LABEL org.opencontainers.image.title="gpu-health-exporter" \
      org.opencontainers.image.version="0.3.0"
COPY --from=build /opt/gpu-health-exporter /opt/gpu-health-exporter
COPY packaging/image/healthcheck /usr/local/bin/healthcheck

# The uid is an uncommon one, because in the host's PID namespace the exporter could signal any process with the same
# uid. Group 0 may also write to the state folder, so that `--user 0` works without root's capabilities.
RUN useradd --uid 60723 --user-group --no-log-init --no-create-home --home-dir /nonexistent \
        --shell /usr/sbin/nologin gpu-health-exporter \
    && install -d -o 60723 -g 0 -m 2775 /var/lib/gpu-health-exporter
USER 60723:60723

# The capability `utility` mounts NVML. `compute` mounts libcuda and its JIT compiler, which the probes need.
# GKE mounts nvidia-smi under /usr/local/nvidia.
# $container tells the exporter that it runs in this image, so that a fix can say which commands to run on the host.
ENV PATH=/opt/gpu-health-exporter/bin:$PATH:/usr/local/nvidia/bin \
    container=gpu-health-exporter \
    NVIDIA_VISIBLE_DEVICES=all \
    NVIDIA_DRIVER_CAPABILITIES=utility,compute

EXPOSE 9723
HEALTHCHECK --interval=30s --timeout=10s --start-period=15s CMD ["healthcheck"]
ENTRYPOINT ["gpu-health-exporter"]
