# A router, two workers on the CPU, and a Redis. docs/kubernetes.md lists the variables.
#   ADMIN_TOKEN=... WORKER_ADMIN_TOKEN=... REDIS_PASSWORD=... docker compose -f deploy/compose/compose.yaml up --build
name: warmroute

x-confined: &confined
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  restart: unless-stopped

x-environment: &environment
  WARMROUTE_HOST: 0.0.0.0
  WARMROUTE_MODEL: ${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}
  WARMROUTE_REDIS_URL: ${REDIS_URL:-redis://:${REDIS_PASSWORD}@redis:6379/0}
  WARMROUTE_FLEET:  # a variable with no value is passed on only if it is set
  HF_TOKEN: ${HF_TOKEN:-}

x-worker: &worker
  <<: *confined
  build: {context: ../.., dockerfile: deploy/docker/worker.Dockerfile}
  environment:
    <<: *environment
    WARMROUTE_ADMIN_TOKEN: &worker-token ${WORKER_ADMIN_TOKEN:?set it to a long random string other than ADMIN_TOKEN}
  volumes: [cache:/cache]
  tmpfs: [/tmp]
  stop_grace_period: 130s  # above --drain-s
  healthcheck:
    test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/health')"]
    interval: 10s
    start_period: 15m

services:
  router:
    <<: *confined
    build: {context: ../.., dockerfile: deploy/docker/router.Dockerfile}
    command: [router, --drain-s=120]  # it finds the workers by their leases
    environment:
      <<: *environment
      WARMROUTE_ADMIN_TOKEN: ${ADMIN_TOKEN:?set it to a long random string}
      WARMROUTE_WORKER_ADMIN_TOKEN: *worker-token
      WARMROUTE_API_KEYS:
    ports: ["${BIND:-127.0.0.1}:30000:30000", "127.0.0.1:29000:29000"]
    volumes: [cache:/cache, state:/state]
    tmpfs: [/tmp]
    depends_on: [worker-0, worker-1]  # so it stops first, and its streams finish
    stop_grace_period: 130s
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:29000/readiness')"]
      interval: 10s
      start_period: 15m

  worker-0:
    <<: *worker
    command: [worker, --advertise-url=http://worker-0:8000, --drain-s=120]

  worker-1:
    <<: *worker
    command: [worker, --advertise-url=http://worker-1:8000, --drain-s=120]

  redis:  # with a REDIS_URL of your own, add --scale redis=0
    <<: *confined
    image: ${REDIS_IMAGE:-redis:7.4-alpine}
    user: redis
    environment:
      REDISCLI_AUTH: &redis-password ${REDIS_PASSWORD:?set it to a long random string of letters and digits}
    command: [redis-server, --dir, /data, --appendonly, "yes", --save, "", --requirepass, *redis-password]
    volumes: [redis:/data]
    healthcheck:
      test: [CMD, redis-cli, -e, ping]
      interval: 10s

volumes:
  cache:
  redis:
  state:
