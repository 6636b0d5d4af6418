{{- $engines := include "warmroute.engines" . | fromYaml -}}
{{- $pools := list -}}
{{- range .Values.pools -}}
{{- $pool := pick . "name" "weight" -}}
{{- if .service -}}
{{- $_ := set $pool "kubernetes" (pick . "service" "port") -}}
{{- with .feedPort }}{{ $_ := set $pool "feed_port" . }}{{ end -}}
{{- else -}}
{{- $engine := get $engines .name -}}
{{- $service := printf "%s-engine-%s" (include "warmroute.name" $) .name -}}
{{- $_ := set $pool "kubernetes" (dict "service" $service "port" "http") -}}
{{- with ternary $engine.autoscaling.minReplicas $engine.replicas $engine.autoscaling.enabled }}{{ $_ := set $pool "size" . }}{{ end -}}
{{- if ne $engine.kind "worker" }}{{ $_ := set $pool "feed_port" 8001 }}{{ end -}}
{{- end -}}
{{- $pools = append $pools $pool -}}
{{- end -}}
{{- $model := merge (pick .Values.model "name" "source") (dict "pools" $pools) .Values.model.settings -}}
{{- with .Values.model.revision }}{{ $_ := set $model "revision" . }}{{ end -}}
{{- with .Values.model.tokenizer }}{{ if ne . "auto" }}{{ $_ := set $model "tokenizer" . }}{{ end }}{{ end -}}
{{- $listen := dict "admin_token" "${file:/etc/warmroute-secrets/admin-token}" -}}
{{- $workers := dict "stream_usage" true "admin_token" "${file:/etc/warmroute-secrets/worker-admin-token}" -}}
{{- if .Values.secrets.engineApiKey }}{{ $_ := set $workers "api_key" "${file:/etc/warmroute-secrets/engine-api-key}" }}{{ end -}}
{{- $fleet := dict "version" 1 "listen" $listen "workers" $workers "models" (list $model) -}}
{{- with .Values.secrets.apiKeys -}}
{{- $tenants := list -}}
{{- range .tenants -}}
{{- $tenants = append $tenants (dict "name" . "api_keys" (list (printf "${file:/etc/warmroute-api-keys/%s}" .))) -}}
{{- end -}}
{{- $_ := set $fleet "access" (dict "tenants" $tenants) -}}
{{- end -}}
# No pod restarts for a change here: the routers read it, and roll it out behind their gates.
apiVersion: v1
kind: ConfigMap
metadata: {{- include "warmroute.metadata" (list . "" "router") | nindent 2 }}
data:
  fleet.yaml: |
    {{- mergeOverwrite $fleet .Values.fleet | toYaml | nindent 4 }}
