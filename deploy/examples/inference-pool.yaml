# Has a Gateway send requests straight to the engines, and ask warmroute which one. It is for a release named warmroute
# with gateway.picker.enabled, whose pool is `main`.
apiVersion: inference.networking.k8s.io/v1
kind: InferencePool
metadata:
  name: chat
spec:
  selector:
    matchLabels: {app.kubernetes.io/instance: warmroute, warmroute/pool: main}
  targetPorts: [{number: 8000}]
  endpointPickerRef:
    name: warmroute-picker
    port: {number: 9002}
    failureMode: FailClose  # FailOpen would let requests past the router's keys, and to the engines' own controls
---
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata:
  name: chat
spec:
  parentRefs: [{name: my-gateway}]
  rules:
    - matches: [{path: {type: PathPrefix, value: /v1}}]
      backendRefs: [{group: inference.networking.k8s.io, kind: InferencePool, name: chat}]
      timeouts: {request: 0s}
