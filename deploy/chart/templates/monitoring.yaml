{{- if (.Values.prometheusRule).enabled }}
{{- if not .Values.gateway.enabled }}{{ fail "prometheusRule watches the gateway's metrics: set gateway.enabled" }}{{ end }}
{{- $metadata := include "warmroute.metadata" (list . "" "admin") | fromYaml }}
{{- /* Each metric is kept to this release, so that two releases do not raise each other's alerts. */}}
{{- $own := printf "${1}{namespace=%q,service=\"%s-admin\",${3}}" .Release.Namespace (include "warmroute.name" .) }}
{{- $rules := .Files.Get "alerts.yaml" | fromYaml }}
{{- range $rules.groups }}{{ range .rules }}{{ $_ := set . "expr" (regexReplaceAll "(warmroute_\\w+)(\\{([^}]*)\\})?" .expr $own | replace ",}" "}") }}{{ end }}{{ end }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata: {{ merge $metadata (dict "labels" (.Values.prometheusRule.labels | default dict)) | toJson }}
spec: {{ toJson $rules }}
---
{{- end }}
{{- if .Values.serviceMonitor.enabled }}
{{- if and .Values.networkPolicy.enabled (not .Values.networkPolicy.monitors) }}
{{- fail "the network policy would block every scrape: name Prometheus in networkPolicy.monitors" }}
{{- end }}
{{- $metadata := include "warmroute.metadata" (list . "" "admin") | fromYaml }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata: {{ merge $metadata (dict "labels" .Values.serviceMonitor.labels) | toJson }}
spec:
  selector:
    matchLabels: {{ omit (include "warmroute.selector" (list . "admin") | fromYaml) "app.kubernetes.io/component" | toJson }}
    matchExpressions:
      - {key: app.kubernetes.io/component, operator: In, values: [admin, engine]}
  endpoints:
    {{- range list "admin" "http" "feed" }}
    - port: {{ . }}
      path: /metrics
      interval: {{ $.Values.serviceMonitor.interval }}
      {{- if and (eq . "admin") (eq (include "warmroute.adminScheme" $) "https") }}
      scheme: https
      tlsConfig: {insecureSkipVerify: true}  # no certificate names a pod's address, and a scrape sends no secret
      {{- end }}
    {{- end }}
{{- end }}
