# Prefill and decode on vLLMs of their own, joined by NIXL. See docs/moving-kv.md.
pools:
  - name: prefill
    role: prefill
    engine: {replicas: 1}
  - name: decode
    role: decode
    engine: {replicas: 3}
