# Prefill and decode on vLLMs of their own, joined by NIXL. See docs/moving-kv.md.
image: registry.example/warmroute:0.1.0
engine:
  image: vllm/vllm-openai:v0.35.0
pools:
  - name: prefill
    role: prefill
    engine: {replicas: 1}
  - name: decode
    role: decode
    engine: {replicas: 3}
