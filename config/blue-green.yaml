# yaml-language-server: $schema=fleet.schema.json
# Two models. To move `chat` from blue to green, swap the weights and run: warmroute apply config/blue-green.yaml
version: 1
redis:
  url: ${REDIS_URL:-redis://127.0.0.1:6379/0}

x-careful: &careful  # keys that start with x- only hold anchors
  steps: [10, 50, 100]
  step_s: 120
  gates: {max_error_rate: 0.01, max_ttft_ratio: 1.5, max_hit_rate_drop: 0.2}

models:
  - name: chat
    aliases: [assistant]
    source: Qwen/Qwen2.5-7B-Instruct
    rollout: *careful
    pools:
      - name: blue
        weight: 100
        dns: chat-blue.example:8000  # every address of the name is a worker
      - name: green
        weight: 0
        dns: chat-green.example:8000
        size: 4  # its whole share needs four ready workers

  - name: code
    source: Qwen/Qwen2.5-Coder-7B-Instruct
    rollout:
      <<: *careful
      steps: [50, 100]  # the same gates, in fewer steps
    pools:
      - leases: {id_prefix: code-}  # workers started with --id code-1, --id code-2 and --redis-url
