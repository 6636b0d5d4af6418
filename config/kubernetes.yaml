# yaml-language-server: $schema=fleet.schema.json
# A router in a pod, with this file in a ConfigMap and the two variables from a Secret.
# Its service account needs `list` and `watch` on endpointslices.
version: 1
redis:
  url: ${REDIS_URL}  # shared by the router's replicas
listen:
  host: 0.0.0.0
  admin_token: ${ADMIN_TOKEN}  # or from a mounted Secret: ${file:/etc/warmroute/admin-token}
workers:
  stream_usage: true
sessions:
  cookie: true  # for browsers, which send no session header
limits:
  shutdown_delay_s: 5  # until the Service has stopped sending here
  drain_s: 120  # terminationGracePeriodSeconds must be above the sum of these two
models:
  - name: chat
    source: Qwen/Qwen2.5-7B-Instruct
    pools:
      - kubernetes:
          service: chat-engines  # in the router's namespace
          port: http  # the port's name in the Service
        feed_port: 8001  # the sidecar in each engine's pod
