# yaml-language-server: $schema=fleet.schema.json
# Stock vLLM engines, each with a `warmroute sidecar` on its host: warmroute router --config config/vllm.yaml
version: 1
redis:
  url: ${REDIS_URL:-redis://127.0.0.1:6379/0}  # the sidecars' --redis-url
workers:
  api_key: ${VLLM_API_KEY:-}  # the engines' --api-key, if they have one
  stream_usage: true  # count the hits of streams too
models:
  - name: Qwen/Qwen2.5-7B-Instruct  # the engines' --served-model-name
    source: Qwen/Qwen2.5-7B-Instruct  # the router takes only the tokenizer and the template
    pools:
      - name: gpus
        urls:
          - http://gpu-1.example:8000
          - http://gpu-2.example:8000
        feed_port: 8001  # each sidecar's --port
