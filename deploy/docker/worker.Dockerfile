# The worker, for NVIDIA GPUs. It also runs without one. From the repository's root:
#   docker build -f deploy/docker/worker.Dockerfile -t REGISTRY/warmroute-worker:0.1.0 .
ARG BASE=python:3.11-slim

FROM ${BASE} AS build
# Linux's torch brings the CUDA libraries and Triton. The host supplies only the driver.
ARG TORCH=2.13.0
WORKDIR /source
COPY requirements.lock ./
RUN python -m venv /opt/warmroute \
    && /opt/warmroute/bin/pip install --no-cache-dir --constraint requirements.lock "torch==${TORCH}"
COPY pyproject.toml README.md LICENSE ./
COPY router router
COPY worker worker
RUN /opt/warmroute/bin/pip install --no-cache-dir --constraint requirements.lock ".[worker]"

FROM ${BASE}
# Triton compiles its launchers with gcc at run time. tini passes SIGTERM on while the model is still loading.
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev tini && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 65532 --user-group --home-dir /cache --create-home warmroute \
    && install -d -o 65532 -g 65532 -m 0700 /state
COPY --from=build /opt/warmroute /opt/warmroute
ENV PATH=/opt/warmroute/bin:$PATH HF_HOME=/cache/huggingface XDG_STATE_HOME=/state PYTHONUNBUFFERED=1 \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 65532:65532
EXPOSE 8000
ENTRYPOINT ["tini", "--", "warmroute"]
CMD ["worker", "--help"]
