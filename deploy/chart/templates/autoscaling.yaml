{{- $name := include "warmroute.name" . }}
{{- range $pool, $engine := include "warmroute.engines" . | fromYaml }}
{{- with $engine.autoscaling }}
{{- if and .enabled (not .external) }}
{{- if and $.Values.models (not (regexMatch "^[A-Za-z0-9]([A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?$" $engine.model.name)) }}
{{- fail (printf "an autoscaler selects its model by a label, which cannot be %s: use a plainer name with this as an alias" $engine.model.name) }}
{{- end }}
{{- if not .minReplicas }}{{ fail "engine.autoscaling.minReplicas can be 0 only with `external`, as for KEDA" }}{{ end }}
{{- if not $.Values.gateway.enabled }}{{ fail "autoscaling reads the gateway's queue: set gateway.enabled" }}{{ end }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata: {{- include "warmroute.metadata" (list $ (printf "engine-%s" $pool) "engine") | nindent 2 }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: {{ $name }}-engine-{{ $pool }}}
  minReplicas: {{ int .minReplicas }}
  maxReplicas: {{ int .maxReplicas }}
  metrics:
    {{- if $.Values.models }}
    - type: External
      external:
        metric:
          name: warmroute_model_open_requests
          selector: {matchLabels: {service: {{ $name }}-admin, model: {{ quote $engine.model.name }}}}
        target: {type: AverageValue, averageValue: {{ quote .inFlightPerEngine }}}
    {{- else }}
    # The queue is empty whenever there are enough engines, so requests in flight keep a busy fleet from shrinking.
    {{- range $metric, $target := dict "warmroute_queue_length" .queuePerEngine "warmroute_in_flight" .inFlightPerEngine }}
    - type: External
      external:
        metric:
          name: {{ $metric }}
          selector: {matchLabels: {service: {{ $name }}-admin}}
        target: {type: AverageValue, averageValue: {{ quote $target }}}
    {{- end }}
    {{- end }}
  behavior:
    scaleDown:  # each engine that goes takes a cache with it
      stabilizationWindowSeconds: {{ int .scaleDownSeconds }}
      policies: [{type: Pods, value: 1, periodSeconds: 300}]
{{- end }}
{{- end }}
{{- end }}
{{- with .Values.gateway.autoscaling }}
{{- if and .enabled $.Values.gateway.enabled }}
{{- $least := .minReplicas | default 2 | int }}
{{- $most := .maxReplicas | default 8 | int }}
{{- if gt $least $most }}{{ fail "gateway.autoscaling.minReplicas is above maxReplicas" }}{{ end }}
{{- if not (($.Values.router.resources).requests).cpu }}{{ fail "gateway.autoscaling needs router.resources.requests.cpu" }}{{ end }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata: {{- include "warmroute.metadata" (list $ "gateway" "gateway") | nindent 2 }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: {{ $name }}-gateway}
  minReplicas: {{ $least }}
  maxReplicas: {{ $most }}
  metrics:
    - type: Resource
      resource: {name: cpu, target: {type: Utilization, averageUtilization: {{ .cpuPercent | default 70 | int }}}}
  behavior:
    scaleDown:  # a router that goes must first finish its streams
      policies: [{type: Pods, value: 1, periodSeconds: 300}]
{{- end }}
{{- end }}
