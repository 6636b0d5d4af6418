# The router and the sidecar, without torch. From the repository's root:
#   docker build -f deploy/docker/router.Dockerfile -t REGISTRY/warmroute:0.1.0 .
ARG BASE=python:3.11-slim

FROM ${BASE} AS build
WORKDIR /source
COPY pyproject.toml requirements.lock README.md LICENSE ./
COPY router router
COPY worker worker
RUN python -m venv /opt/warmroute \
    && /opt/warmroute/bin/pip install --no-cache-dir --constraint requirements.lock ".[tracing,picker]"

FROM ${BASE}
# Process 1 ignores a signal until it has a handler for it, so tini passes SIGTERM on during start-up too.
RUN apt-get update && apt-get install -y --no-install-recommends tini && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 65532 --user-group --home-dir /cache --create-home warmroute \
    && install -d -o 65532 -g 65532 -m 0700 /state
COPY --from=build /opt/warmroute /opt/warmroute
ENV PATH=/opt/warmroute/bin:$PATH HF_HOME=/cache/huggingface XDG_STATE_HOME=/state PYTHONUNBUFFERED=1
USER 65532:65532
EXPOSE 30000 29000 8001
ENTRYPOINT ["tini", "--", "warmroute"]
CMD ["--help"]
