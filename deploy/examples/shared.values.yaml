# A shared fleet: two models, two tenants, an Ingress and alerts. `code` scales from zero, with keda.yaml.
image: registry.example/warmroute:0.1.0
commonLabels: {team: inference}
engine:
  image: vllm/vllm-openai:v0.35.0
models:
  - name: chat
    source: Qwen/Qwen2.5-7B-Instruct
    settings:
      adapters: [{name: support-tone, path: /adapters/support-tone-v3, replicas: 2}]
    engine:
      volumes: [{name: adapters, persistentVolumeClaim: {claimName: adapters}}]
      volumeMounts: [{name: adapters, mountPath: /adapters, readOnly: true}]
      autoscaling: {enabled: true}
  - name: code
    source: Qwen/Qwen2.5-Coder-32B-Instruct
    settings: {wait_for_workers_s: 600}
    engine:
      gpus: 2
      autoscaling: {enabled: true, external: true, minReplicas: 0}
secrets:
  apiKeys: {name: llm-keys, tenants: [search, support]}
fleet:
  access:
    tenants:
      - {name: search, tokens_per_minute: 2000000, max_priority: standard}
      - {name: support, models: [chat, support-tone]}
gateway:
  autoscaling: {enabled: true}
ingress: {enabled: true, className: nginx, host: llm.example, tlsSecret: llm-tls}
serviceMonitor: {enabled: true}
prometheusRule: {enabled: true}
networkPolicy:
  clients:
    - namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: ingress-nginx}}
  monitors:
    - namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: monitoring}}
