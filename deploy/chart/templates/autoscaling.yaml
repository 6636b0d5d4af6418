{{- $name := include "warmroute.name" . }}
{{- range $pool, $engine := include "warmroute.engines" . | fromYaml }}
{{- with $engine.autoscaling }}
{{- if .enabled }}
{{- if not $.Values.gateway.enabled }}{{ fail "autoscaling reads the gateway's queue: set gateway.enabled" }}{{ end }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata: {{- include "warmroute.metadata" (list $ (printf "engine-%s" $pool) "engine") | nindent 2 }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: {{ $name }}-engine-{{ $pool }}}
  minReplicas: {{ int .minReplicas }}
  maxReplicas: {{ int .maxReplicas }}
  # The queue is empty whenever there are enough engines, so requests in flight keep a busy fleet from shrinking.
  metrics:
    {{- range $metric, $target := dict "warmroute_queue_length" .queuePerEngine "warmroute_in_flight" .inFlightPerEngine }}
    - type: External
      external:
        metric:
          name: {{ $metric }}
          selector: {matchLabels: {service: {{ $name }}-admin}}
        target: {type: AverageValue, averageValue: {{ quote $target }}}
    {{- end }}
  behavior:
    scaleDown:  # each engine that goes takes a cache with it
      stabilizationWindowSeconds: {{ int .scaleDownSeconds }}
      policies: [{type: Pods, value: 1, periodSeconds: 300}]
{{- end }}
{{- end }}
{{- end }}
