# SGLang on two GPUs a pod, with your own Redis and Secrets.
image: registry.example/warmroute:0.1.0
model:
  name: chat
  source: Qwen/Qwen2.5-7B-Instruct
  revision: main
fleetName: chat
secrets:
  existing: llm-tokens
  redisUrl: {name: llm-redis, key: url}
  hubToken: {name: llm-hub, key: token}
  engineApiKey: {name: llm-api, key: key}
engine:
  kind: sglang
  image: lmsysorg/sglang:v1.0.1
  gpus: 2
  args: [--tp-size=2]
