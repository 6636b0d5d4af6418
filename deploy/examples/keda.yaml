# KEDA scales the model `code` of shared.values.yaml from zero, in a release named warmroute in the namespace llm.
# Its first request waits at the router for `wait_for_workers_s`, and counts in this metric meanwhile.
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: warmroute-engine-code
spec:
  scaleTargetRef: {name: warmroute-engine-code}
  minReplicaCount: 0
  maxReplicaCount: 8
  pollingInterval: 10
  cooldownPeriod: 1800  # the last engine takes its cache with it, and the next needs minutes to start
  triggers:
    - type: prometheus
      metadata:
        serverAddress: http://prometheus-operated.monitoring:9090
        query: sum(max_over_time(warmroute_model_open_requests{namespace="llm",service="warmroute-admin",model="code"}[1m]))
        threshold: "32"  # for each engine
    - type: prometheus  # a request that ends between two scrapes shows only here
      metadata:
        serverAddress: http://prometheus-operated.monitoring:9090
        query: sum(rate(warmroute_usage_requests_total{namespace="llm",service="warmroute-admin",model="code"}[5m]))
        threshold: "1000"  # so high that it only keeps the first engine
