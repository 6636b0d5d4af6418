# Every key of the released fleet file, away from its default where it has one. It is only read, and never served.
version: 1
redis: {url: "redis://127.0.0.1:6379/1"}
listen:
  host: localhost
  port: 30001
  admin_port: 29001
  admin_token: ${file:secret}
  tls_cert_file: cert.pem
  tls_key_file: key.pem
access:
  tenant_header: x-tenant
  isolate_tenants: true
  tenants:
    - {name: edge, api_keys: [a], pinning_keys: [b], gateway: true, requests_per_s: 2.5, burst: 5, max_concurrent: 9}
    - {name: "*", max_concurrent: 1}
workers:
  api_key: ${WORKER_KEY}
  admin_token: ${UNSET:-fallback}
  ca_file: ca.pem
  resume_streams: true
  stream_usage: true
  warming: false
sessions:
  sources: header:x-user, body:user, cookie:sid
  idle_s: 60
  limit: 10
  strict: true
  cookie: true
limits:
  queue_size: 1
  queue_timeout_s: 2
  drain_s: 3
  shutdown_delay_s: 4
  max_body_bytes: 5000
  max_held_bytes: 6000
  max_requests: 7
  client_timeout_s: 8
  connect_timeout_s: 9
  first_token_timeout_s: 10
  reply_timeout_s: 11
  stall_timeout_s: 12
models:
  - name: long-forms
    aliases: [no, 1.10]
    source: example/model
    revision: v1
    chat_template: "{{ messages }}"
    policy: least_load
    pools:
      - name: listed
        weight: 12.5
        size: 3
        feed_port: 8001
        source: example/other
        revision: v2
        chat_template: "{{ messages[0] }}"
        urls: [127.0.0.1:8001/v1]
      - name: leased
        leases: {id_prefix: "$${a}-"}
      - name: named
        dns: {name: engines.example, port: 8000, interval_s: 1, scheme: https}
      - name: service
        kubernetes:
          service: engines
          namespace: models
          port: 8000
          scheme: https
          api_url: https://api.example
          token_file: token
          ca_file: ca.pem
      - name: own
        local: {workers: 2, args: --block-size 8 --eviction lru}
    pins:
      - name: chat
        messages: [{role: system, content: "Nothing here is expanded: ${HOME}"}]
        tools: [{type: function, function: {name: find}}]
        chat_template_kwargs: {enable_thinking: false}
        cache_salt: salt
        add_generation_prompt: true
        replicas: 2
        ttl_s: 60
        model: long-forms
      - {name: ids, prompt: [1, 2, 3]}
    rollout:
      steps: [5, 100]
      step_s: 1
      pause_s: 2
      ready_timeout_s: 3
      gates: {max_error_rate: 0.5, max_ttft_ratio: 4, max_hit_rate_drop: 0.6, min_samples: 7}
  - name: short-forms
    source: example/model
    pools:
      - {name: leased, leases: true}
      - {name: named, dns: "engines.example:8000"}
      - {name: service, kubernetes: engines}
      - {name: own, local: 2}
