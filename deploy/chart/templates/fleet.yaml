{{- $models := list -}}
{{- range $given := (include "warmroute.models" . | fromYaml).models -}}
{{- $pools := list -}}
{{- range $given.pools -}}
{{- $pool := pick . "name" "weight" "role" -}}
{{- with .peerPort }}{{ $_ := set $pool "peer_port" . }}{{ end -}}
{{- with .maxConcurrent }}{{ $_ := set $pool "max_concurrent" . }}{{ end -}}
{{- if .engine -}}
{{- $service := printf "%s-engine-%s" (include "warmroute.name" $) .name -}}
{{- $_ := set $pool "kubernetes" (dict "service" $service "port" "http") -}}
{{- with ternary .engine.autoscaling.minReplicas .engine.replicas .engine.autoscaling.enabled }}{{ $_ := set $pool "size" . }}{{ end -}}
{{- if ne .engine.kind "worker" }}{{ $_ := set $pool "feed_port" 8001 }}{{ end -}}
{{- else -}}
{{- $_ := set $pool "kubernetes" (ternary (pick . "service" "port") (dict "inference_pool" .inferencePool) (hasKey . "service")) -}}
{{- with .feedPort }}{{ $_ := set $pool "feed_port" . }}{{ end -}}
{{- end -}}
{{- $pools = append $pools $pool -}}
{{- end -}}
{{- $model := merge (pick $given "name" "source") (dict "pools" $pools) $given.settings -}}
{{- with $given.revision }}{{ $_ := set $model "revision" . }}{{ end -}}
{{- with $given.tokenizer }}{{ if ne . "auto" }}{{ $_ := set $model "tokenizer" . }}{{ end }}{{ end -}}
{{- $models = append $models $model -}}
{{- end -}}
{{- $listen := dict "admin_token" "${file:/etc/warmroute-secrets/admin-token}" -}}
{{- $workers := dict "stream_usage" true "admin_token" "${file:/etc/warmroute-secrets/worker-admin-token}" -}}
{{- if .Values.secrets.engineApiKey }}{{ $_ := set $workers "api_key" "${file:/etc/warmroute-secrets/engine-api-key}" }}{{ end -}}
{{- $fleet := dict "version" 1 "listen" $listen "workers" $workers "models" $models -}}
{{- $fleet = mergeOverwrite $fleet (deepCopy .Values.fleet) -}}
{{- /* A tenant with a key in the Secret gets its limits from the entry of the same name in fleet.access. */ -}}
{{- with .Values.secrets.apiKeys -}}
{{- $access := $fleet.access | default dict -}}
{{- $tenants := $access.tenants | default list -}}
{{- range $name := .tenants -}}
{{- $tenant := dict -}}
{{- range $tenants }}{{ if eq .name $name }}{{ $tenant = . }}{{ end }}{{ end -}}
{{- if not $tenant }}{{ $tenants = append $tenants (set $tenant "name" $name) }}{{ end -}}
{{- $_ := set $tenant "api_keys" (append ($tenant.api_keys | default list) (printf "${file:/etc/warmroute-api-keys/%s}" $name)) -}}
{{- end -}}
{{- $_ := set $fleet "access" (set $access "tenants" $tenants) -}}
{{- end -}}
# No pod restarts for a change here: the routers read it, and roll it out behind their gates.
apiVersion: v1
kind: ConfigMap
metadata: {{- include "warmroute.metadata" (list . "" "router") | nindent 2 }}
data:
  fleet.yaml: |
    {{- toYaml $fleet | nindent 4 }}
