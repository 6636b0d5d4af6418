{{- $name := include "warmroute.name" . }}
{{- with .Values.ingress }}
{{- if .enabled }}
{{- /* ingress-nginx reads these, and others ignore them. A request may be queued, and silent, for minutes. */}}
{{- $annotations := dict }}
{{- range $key, $value := dict "proxy-buffering" "off" "proxy-request-buffering" "off" "proxy-http-version" "1.1" "proxy-body-size" "64m" "proxy-read-timeout" "3600" "proxy-send-timeout" "3600" "proxy-next-upstream" "error" }}
{{- $_ := set $annotations (printf "nginx.ingress.kubernetes.io/%s" $key) $value }}
{{- end }}
{{- if eq (include "warmroute.adminScheme" $) "https" }}
{{- $_ := set $annotations "nginx.ingress.kubernetes.io/backend-protocol" "HTTPS" }}
{{- end }}
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata: {{- include "warmroute.metadata" (list $ "" "gateway" (mergeOverwrite $annotations (.annotations | default dict))) | nindent 2 }}
spec:
  {{- with .className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  {{- if .tlsSecret }}
  tls: [{hosts: [{{ quote .host }}], secretName: {{ quote .tlsSecret }}}]
  {{- end }}
  rules:
    - host: {{ required "set `ingress.host`" .host | quote }}
      http:
        paths:
          {{- range .paths | default (list "/v1") }}
          - path: {{ quote . }}
            pathType: Prefix
            backend: {service: {name: {{ $name }}, port: {name: http}}}
          {{- end }}
{{- end }}
{{- end }}
{{- with .Values.httpRoute }}
{{- if .enabled }}
{{- if not .parentRefs }}{{ fail "set `httpRoute.parentRefs`: the Gateway that serves it" }}{{ end }}
---
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata: {{- include "warmroute.metadata" (list $ "" "gateway" .annotations) | nindent 2 }}
spec:
  parentRefs: {{ toJson .parentRefs }}
  {{- with .hostnames }}
  hostnames: {{ toJson . }}
  {{- end }}
  rules:
    - matches:
        {{- range .paths | default (list "/v1") }}
        - path: {type: PathPrefix, value: {{ quote . }}}
        {{- end }}
      backendRefs: [{name: {{ $name }}, port: {{ int $.Values.gateway.service.port }}}]
      timeouts: {request: 0s, backendRequest: 0s}  # none: a default of some seconds would cut streams short
{{- end }}
{{- end }}
