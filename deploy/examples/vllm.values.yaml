# Two routers in front of four or more vLLM engines, each with its sidecar, scaled on the routers' queue.
image: registry.example/warmroute:0.1.0
imagePullSecrets: [registry-login]
model:
  name: chat
  source: Qwen/Qwen2.5-7B-Instruct
secrets:
  apiKeys: {name: llm-keys, tenants: [search, support]}  # since the ingress controller is admitted below
engine:
  kind: vllm
  image: vllm/vllm-openai:v0.35.0
  args: [--max-model-len=32768]
  resources:
    requests: {cpu: "4", memory: 32Gi}
  autoscaling: {enabled: true, minReplicas: 4}
serviceMonitor:
  enabled: true
networkPolicy:
  clients:
    - podSelector: {}
    - namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: ingress-nginx}}
  monitors:
    - namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: monitoring}}
