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
