{{- /* A rule with an empty `from` admits everyone, so an empty list of peers must give no rule. */}}
{{- if .Values.networkPolicy.enabled }}
{{- $policy := .Values.networkPolicy }}
{{- $pods := dict }}
{{- range list "gateway" "client" "engine" "redis" }}
{{- $_ := set $pods . (dict "podSelector" (dict "matchLabels" (include "warmroute.selector" (list $ .) | fromYaml))) }}
{{- end }}
{{- if .Values.gateway.enabled }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "warmroute.metadata" (list . "gateway" "gateway") | nindent 2 }}
spec:
  podSelector: {{ toJson $pods.gateway.podSelector }}
  policyTypes: [Ingress]
  ingress:
    {{- with $policy.clients }}
    - {from: {{ toJson . }}, ports: [{port: 30000}]}
    {{- end }}
    {{- with (.Values.gateway.picker).proxies }}
    - {from: {{ toJson . }}, ports: [{port: 9002}]}
    {{- end }}
    {{- with $policy.monitors }}
    - {from: {{ toJson . }}, ports: [{port: 29000}]}
    {{- end }}
{{- end }}
{{- if include "warmroute.engines" . | fromYaml }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "warmroute.metadata" (list . "engine" "engine") | nindent 2 }}
spec:
  podSelector: {{ toJson $pods.engine.podSelector }}
  policyTypes: [Ingress]
  ingress:
    - from: {{ concat (list $pods.gateway $pods.client) $policy.monitors | toJson }}
      ports: [{port: 8000}, {port: 8001}]
    {{- with (.Values.gateway.picker).proxies }}
    - {from: {{ toJson . }}, ports: [{port: 8000}]}
    {{- end }}
    {{- $moving := dict }}
    {{- range include "warmroute.engines" . | fromYaml }}
    {{- if eq .kind "worker" }}{{ $_ := set $moving "overHttp" true }}
    {{- else if or .peerPort (include "warmroute.splitRole" .) }}{{ $_ := set $moving "onAnyPort" true }}{{ end }}
    {{- end }}
    {{- if $moving.onAnyPort }}
    - from: [{{ toJson $pods.engine }}]  # a KV connector chooses its own ports
    {{- else if $moving.overHttp }}
    - {from: [{{ toJson $pods.engine }}], ports: [{port: 8000}]}  # workers copy prefixes from each other
    {{- end }}
{{- end }}
{{- if not .Values.secrets.redisUrl }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "warmroute.metadata" (list . "redis" "redis") | nindent 2 }}
spec:
  podSelector: {{ toJson $pods.redis.podSelector }}
  policyTypes: [Ingress]
  ingress:
    - from:
        {{- range list $pods.gateway $pods.client $pods.engine }}
        - {{ toJson . }}
        {{- end }}
        - podSelector: {matchLabels: {warmroute/fleet: {{ include "warmroute.name" . }}}}  # patched engines
      ports: [{port: 6379}]
{{- end }}
{{- end }}
