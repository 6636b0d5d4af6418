{{- range $pool, $engine := include "warmroute.engines" . | fromYaml }}
{{- $suffix := printf "engine-%s" $pool }}
{{- $selector := set (include "warmroute.selector" (list $ "engine") | fromYaml) "warmroute/pool" $pool }}
{{- $stock := ne $engine.kind "worker" }}
{{- $defaults := dict }}
{{- if $engine.gpus }}
{{- $_ := set $defaults "tolerations" (list (dict "key" $engine.gpuResource "operator" "Exists" "effect" "NoSchedule")) }}
{{- end }}
---
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "warmroute.metadata" (list $ $suffix "engine") | nindent 2 }}
spec:
  {{- if not $engine.autoscaling.enabled }}
  replicas: {{ int $engine.replicas }}
  {{- end }}
  strategy:
    rollingUpdate: {{ pick $engine "maxSurge" "maxUnavailable" | toJson }}
  minReadySeconds: {{ int $engine.warmSeconds }}
  progressDeadlineSeconds: {{ add (include "warmroute.graceSeconds" $) $engine.startupSeconds $engine.warmSeconds }}
  selector:
    matchLabels: {{ toJson $selector }}
  template:
    metadata:
      # Without the chart's version, which alone is no reason to empty every cache.
      labels: {{- include "warmroute.podLabels" (list $ $selector $engine.podLabels) | nindent 8 }}
      annotations: {{ toJson $engine.podAnnotations }}
    spec:
      {{- include "warmroute.pod" (list $ $engine.pod $defaults) | nindent 6 }}
      terminationGracePeriodSeconds: {{ include "warmroute.graceSeconds" $ }}
      {{- if $stock }}
      initContainers:
        - {{ include "warmroute.sidecar" (list $ $engine) | indent 10 | trim }}
      {{- end }}
      containers:
        - {{ include "warmroute.engine" (list $ $engine) | indent 10 | trim }}
      volumes: {{- include "warmroute.modelVolumes" (list $ $engine.cacheVolume) | nindent 8 }}
        - {name: shared-memory, emptyDir: {medium: Memory}}
        - {{ include "warmroute.secretsVolume" (list $ "worker-admin-token") | indent 10 | trim }}
        {{- if $stock }}
        - {name: sidecar-state, emptyDir: {}}
        {{- end }}
        {{- with $engine.volumes }}{{ toYaml . | nindent 8 }}{{ end }}
---
# Routers read its EndpointSlices, and call the pods themselves.
apiVersion: v1
kind: Service
metadata: {{- include "warmroute.metadata" (list $ $suffix "engine") | nindent 2 }}
spec:
  clusterIP: None
  selector: {{ toJson $selector }}
  ports:
    - {name: http, port: 8000, targetPort: 8000}
    {{- if $stock }}
    - {name: feed, port: 8001, targetPort: 8001}
    {{- end }}
{{- end }}
