{{- if .Values.disruptionBudget.enabled }}
{{- $budgets := dict }}
{{- if .Values.gateway.enabled }}
{{- $_ := set $budgets "gateway" (include "warmroute.selector" (list . "gateway") | fromYaml) }}
{{- end }}
{{- range $pool, $_ := include "warmroute.engines" . | fromYaml }}
{{- $selector := set (include "warmroute.selector" (list $ "engine") | fromYaml) "warmroute/pool" $pool }}
{{- $_ := set $budgets (printf "engine-%s" $pool) $selector }}
{{- end }}
{{- range $suffix, $selector := $budgets }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "warmroute.metadata" (list $ $suffix (get $selector "app.kubernetes.io/component")) | nindent 2 }}
spec:
  maxUnavailable: {{ $.Values.disruptionBudget.maxUnavailable }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{ toJson $selector }}
{{- end }}
{{- end }}
