# For the Gateway API and a release named warmroute. Add the proxy's namespace to networkPolicy.clients.
# Install the chart with secrets.apiKeys first, as vllm.values.yaml does, so that the routers ask each client for a key.
# The API has no setting for buffering, and Envoy streams unless a policy reads or compresses bodies: attach none here.
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata:
  name: warmroute
spec:
  parentRefs: [{name: my-gateway}]
  hostnames: [llm.example]
  rules:
    - matches: [{path: {type: PathPrefix, value: /v1}}]
      backendRefs: [{name: warmroute, port: 80}]
      timeouts: {request: 0s, backendRequest: 0s}  # none: a default of some seconds would cut streams short
