# docs/kubernetes.md is the guide. No image is published: build deploy/docker/, and push to a registry of your own.

image: ""  # required: the router's and the sidecar's, as REGISTRY/NAME:TAG
imagePullPolicy: IfNotPresent
imagePullSecrets: []  # names of Secrets

commonLabels: {}  # on every object and pod
commonAnnotations: {}  # on every object
serviceAccount:  # the routers'
  annotations: {}

# The one model of a release. For several, see `models`.
model:
  name: chat  # what clients ask for
  source: HuggingFaceTB/SmolLM2-135M-Instruct  # a hub name, or a folder under /models
  revision: ""
  tokenizer: auto  # where prompts are tokenized: local, engine, or auto for the engine wherever local would be wrong
  volume: {}  # mounted read-only at /models in every pod, such as {persistentVolumeClaim: {claimName: models}}
  settings: {}  # more keys of the fleet file's model: aliases, policy, pins, rollout, adapters, split and so on

# Several models, in place of `model` and `pools`. Each has the keys of `model` but `volume`, and may have its own
# `engine` values and `pools`. Without `pools` it gets one, named after it.
models: []

fleet: {}  # the fleet file's `access` and `sessions`, and more of its `workers` and `limits`
fleetName: ""  # keeps this release apart from other fleets on a Redis of your own

# Secrets are named here, and never given.
secrets:
  # A Secret with the keys admin-token, worker-admin-token and, for the chart's Redis, a URL-safe redis-password.
  # Without it the chart makes one, and keeps it across upgrades.
  existing: ""
  redisUrl: {}  # {name, key} of the URL of your own Redis. The chart then runs none
  hubToken: {}  # {name, key} of a token for gated models
  apiKeys: {}  # {name, tenants}: the routers ask clients for a key, and this Secret has one under each tenant's name
  engineApiKey: {}  # {name, key} of the key that the engines ask for. It does not close the routers

# A pod that is told to stop serves on for the delay, and then has drainSeconds to finish. Grace periods follow.
shutdownDelaySeconds: 5
drainSeconds: 120

ipv6: false  # true where pods' first address is IPv6

# Shape 1: routers behind a Service.
gateway:
  enabled: true
  replicas: 2
  service: {type: ClusterIP, port: 80, annotations: {}}
  pod: {}  # more of the pod's spec: nodeSelector, tolerations, priorityClassName
  podLabels: {}
  podAnnotations: {}
  autoscaling: {enabled: false, minReplicas: 2, maxReplicas: 8, cpuPercent: 70}
  picker:  # the endpoint picker, for Envoy, Istio or kgateway: see docs/gateway.md
    enabled: false
    proxies: []  # NetworkPolicy peers: Envoy's pods, which may then call the picker and the engines

# Either needs secrets.apiKeys, and its proxy in networkPolicy.clients.
ingress:
  enabled: false
  className: ""
  host: ""
  tlsSecret: ""
  paths: [/v1]
  annotations: {}
httpRoute:
  enabled: false
  parentRefs: []
  hostnames: []
  paths: [/v1]
  annotations: {}

# Shape 2: engines, each with its sidecar. These are the defaults of every pool.
engine:
  kind: vllm  # vllm, sglang, or worker for warmroute's own, which publishes its cache without a sidecar
  image: ""  # required, unless every pool names a service
  replicas: 2
  gpus: 1  # for each pod. Several share the model by tensor parallelism, unless `args` say how
  gpuResource: nvidia.com/gpu
  # Tokens in a block of the cache, or auto for the engine's own choice. default is auto for vLLM, and else 64
  blockSize: default
  args: []
  env: []
  resources:
    requests: {cpu: "2", memory: 8Gi}
  securityContext: {}  # over the chart's, for an image that needs more
  cacheVolume: {}  # for downloaded weights and compiled kernels; an emptyDir by default
  volumes: []
  volumeMounts: []
  startupSeconds: 1800
  maxSurge: 0  # an update needs no spare GPU. With one to spare, set 1 here and 0 below
  maxUnavailable: 1
  warmSeconds: 30  # how long a new pod is ready, and being warmed, before the next old one goes
  autoscaling:  # needs an external metrics adapter: see deploy/examples/prometheus-adapter.yaml
    enabled: false
    external: false  # true leaves it to an autoscaler of your own: see deploy/examples/keda.yaml
    minReplicas: 2
    maxReplicas: 8
    queuePerEngine: 4
    inFlightPerEngine: 32
    scaleDownSeconds: 900
  pod: {}
  podLabels: {}
  podAnnotations: {}

# Each pool is a Deployment, with its own `engine` values over those above; or, with `service`, engines that you run:
#   {name: theirs, service: SERVICE, port: NAME_OR_NUMBER, feedPort: 8001}
#   {name: theirs, inferencePool: NAME, feedPort: 8001}
# Any may have `role`, `maxConcurrent` and `peerPort`, as in the fleet file. A role adds the engine's flags for it.
pools:
  - name: main
    weight: 100

# Shape 3: your application, with a router on its localhost.
client:
  enabled: false
  replicas: 1
  container: {}  # the application's, with at least an image. It gets OPENAI_BASE_URL
  volumes: []
  pod: {}
  podLabels: {}
  podAnnotations: {}

router:  # in the gateway and the client sidecar
  args: []
  env: []
  volumes: []
  volumeMounts: []
  resources:
    requests: {cpu: 500m, memory: 512Mi}
    limits: {memory: 2Gi}

sidecar:
  args: []
  env: []
  volumeMounts: []  # of `engine.volumes`
  resources:
    requests: {cpu: 200m, memory: 256Mi}
    limits: {memory: 1Gi}

redis:
  image: redis:7.4-alpine
  maxMemory: 768mb
  storage: 4Gi  # of its claim, which keeps pins, revisions and drains
  storageClass: ""  # the cluster's default
  volume: {}  # in place of that claim, such as {persistentVolumeClaim: {claimName: mine}}
  resources:
    requests: {cpu: 100m, memory: 256Mi}
    limits: {memory: 1Gi}
  pod: {}

podSecurityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  fsGroup: 65532
  seccompProfile: {type: RuntimeDefault}

disruptionBudget:
  enabled: true
  maxUnavailable: 1

networkPolicy:  # each list holds NetworkPolicy peers
  enabled: true
  clients: [{podSelector: {}}]  # who may call the gateway: this namespace. Add your ingress controller's
  monitors: []  # who may reach the admin port, and the engines' and sidecars' ports

serviceMonitor:
  enabled: false
  interval: 15s
  labels: {}

prometheusRule:  # the alerts of alerts.yaml, for this release
  enabled: false
  labels: {}
