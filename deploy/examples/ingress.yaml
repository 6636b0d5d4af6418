# For ingress-nginx and a release named warmroute. Add the controller's namespace to networkPolicy.clients.
# Install the chart with secrets.apiKeys first, as vllm.values.yaml does, so that the routers ask each client for a key.
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: warmroute
  annotations:
    nginx.ingress.kubernetes.io/proxy-buffering: "off"
    nginx.ingress.kubernetes.io/proxy-request-buffering: "off"
    nginx.ingress.kubernetes.io/proxy-http-version: "1.1"
    nginx.ingress.kubernetes.io/proxy-body-size: 64m  # the router's own limit
    nginx.ingress.kubernetes.io/proxy-read-timeout: "3600"  # a request may be queued, and silent, for minutes
    nginx.ingress.kubernetes.io/proxy-send-timeout: "3600"
    nginx.ingress.kubernetes.io/proxy-next-upstream: error  # a slow generation is not run twice
spec:
  ingressClassName: nginx
  tls: [{hosts: [llm.example], secretName: llm-tls}]
  rules:
    - host: llm.example
      http:
        paths:
          - path: /v1
            pathType: Prefix
            backend:
              service: {name: warmroute, port: {name: http}}
