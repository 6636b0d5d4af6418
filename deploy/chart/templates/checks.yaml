{{- /* Fails the rendering for values that cannot work, beyond what values.schema.json can tell. It renders nothing. */ -}}
{{- $names := list -}}
{{- $mounted := list -}}
{{- range .Values.router.volumeMounts }}{{ $mounted = append $mounted .mountPath }}{{ end -}}

{{- if and .Values.models (ne (toJson .Values.pools) (toJson (list (dict "name" "main" "weight" 100)))) -}}
{{- fail "`pools` belongs to `model`: with `models`, give each model its own `pools`" -}}
{{- end -}}
{{- range $model := (include "warmroute.models" . | fromYaml).models -}}
{{- $own := concat (list $model.name) ($model.settings.aliases | default list | toStrings) -}}
{{- range $model.settings.adapters }}{{ $own = append $own .name }}{{ end -}}
{{- range $own -}}
{{- if has . $names }}{{ fail (printf "two models, aliases or adapters are named %s" .) }}{{ end -}}
{{- $names = append $names . -}}
{{- end -}}
{{- if contains "://" $model.source -}}
{{- fail (printf "the source of %s must be a hub name such as ORG/NAME, or a folder; not %s" $model.name $model.source) -}}
{{- end -}}
{{- if and (hasPrefix "/models/" $model.source) (not $.Values.model.volume) (not (has "/models" $mounted)) -}}
{{- fail (printf "the source of %s is under /models, so set model.volume" $model.name) -}}
{{- end -}}
{{- $weight := 0 -}}
{{- range $model.pools }}{{ $weight = add $weight (ternary .weight 100 (hasKey . "weight")) }}{{ end -}}
{{- $roles := dict -}}
{{- range $model.pools }}{{ $_ := set $roles (.role | default "both") true }}{{ end -}}
{{- if and $roles.prefill (eq (len $roles) 1) }}{{ fail (printf "%s has a prefill pool, and none to decode" $model.name) }}{{ end -}}
{{- if and (not $roles.prefill) (or $roles.decode (eq (toString $model.settings.split) "always")) -}}
{{- fail (printf "%s needs a pool with role prefill, to split requests" $model.name) -}}
{{- end -}}
{{- if not $weight }}{{ fail (printf "every pool of %s has weight 0, so none would get traffic" $model.name) }}{{ end -}}
{{- end -}}

{{- range $pool, $engine := include "warmroute.engines" . | fromYaml -}}
{{- $where := printf "in the pool %s, " $pool -}}
{{- range $arg := $engine.args -}}
{{- $flag := splitList "=" $arg | first | replace "_" "-" -}}
{{- if has $flag (list "--kv-events-config" "--port" "--host" "--served-model-name" "--model" "--model-path" "--no-enable-prefix-caching" "--disable-radix-cache") -}}
{{- fail (printf "%sengine.args has %s, which would undo a flag that the chart sets" $where $flag) -}}
{{- else if regexMatch "^--[a-z-]+ " $arg -}}
{{- fail (printf "%sthe flag %q in engine.args needs = before its value, or an entry for each" $where $arg) -}}
{{- else if hasPrefix "--kv-events-config." $flag -}}
{{- fail (printf "%sengine.args has %s, and the chart sets --kv-events-config" $where $flag) -}}
{{- end -}}
{{- end -}}
{{- range $part := list "limits" "requests" -}}
{{- range $name, $count := get $engine.resources $part | default dict -}}
{{- $is_same := and (eq $name $engine.gpuResource) (eq (toString $count) (toString $engine.gpus)) -}}
{{- if and (or (eq $name $engine.gpuResource) (hasSuffix "/gpu" $name)) $engine.gpus (not $is_same) -}}
{{- fail (printf "%sengine.resources.%s has %s: say that with engine.gpus and engine.gpuResource" $where $part $name) -}}
{{- end -}}
{{- end -}}
{{- end -}}
{{- if and (eq $engine.kind "worker") (gt (int $engine.gpus) 1) -}}
{{- fail (printf "%sengine.gpus is above 1, and warmroute's worker uses one GPU" $where) -}}
{{- end -}}
{{- if and (eq $engine.kind "worker") (eq (toString $engine.role) "decode") (not (contains "--host-cache-tokens" (toJson $engine.args))) -}}
{{- fail (printf "%swarmroute's worker decodes for another only with --host-cache-tokens in engine.args" $where) -}}
{{- end -}}
{{- if $engine.model.settings.adapters -}}
{{- if eq $engine.kind "worker" }}{{ fail (printf "%sadapters need engine.kind vllm or sglang" $where) }}{{ end -}}
{{- $args := toJson $engine.args -}}
{{- if and (eq $engine.kind "sglang") (not (and (contains "--max-lora-rank" $args) (contains "--lora-target-modules" $args))) -}}
{{- fail (printf "%sSGLang loads adapters only with --max-lora-rank and --lora-target-modules in engine.args" $where) -}}
{{- end -}}
{{- end -}}
{{- if and (has (toString $engine.maxSurge) (list "0" "0%")) (has (toString $engine.maxUnavailable) (list "0" "0%")) -}}
{{- fail (printf "%sengine.maxSurge and engine.maxUnavailable are both 0, so no update could begin" $where) -}}
{{- end -}}
{{- if and $engine.autoscaling.enabled (gt (int $engine.autoscaling.minReplicas) (int $engine.autoscaling.maxReplicas)) -}}
{{- fail (printf "%sengine.autoscaling.minReplicas is above maxReplicas" $where) -}}
{{- end -}}
{{- $mounts := concat ($engine.volumeMounts | default list) (ternary list ($.Values.sidecar.volumeMounts | default list) (eq $engine.kind "worker")) -}}
{{- include "warmroute.checkMounts" (list $mounts $engine.volumes "engine.volumes") -}}
{{- end -}}
{{- include "warmroute.checkMounts" (list .Values.router.volumeMounts .Values.router.volumes "router.volumes") -}}

{{- $access := .Values.fleet.access | default dict -}}
{{- $variables := list -}}
{{- range .Values.router.env }}{{ $variables = append $variables .name }}{{ end -}}
{{- range $tenant := $access.tenants -}}
{{- $keys := concat ($tenant.api_keys | default list) ($tenant.pinning_keys | default list) -}}
{{- range $keys -}}
{{- if not (regexMatch "^\\$\\{[^}]+\\}$" .) -}}
{{- fail (printf "a key of the tenant %s would be in a ConfigMap: use secrets.apiKeys, ${VARIABLE} or ${file:PATH}" $tenant.name) -}}
{{- end -}}
{{- $variable := trimPrefix "${" . | trimSuffix "}" -}}
{{- if not (or (contains ":" $variable) (has $variable $variables)) -}}
{{- fail (printf "a key of the tenant %s is in the variable %s: give it in router.env, from a Secret" $tenant.name $variable) -}}
{{- end -}}
{{- end -}}
{{- if not (or $keys $access.tenant_header (has $tenant.name (($.Values.secrets.apiKeys).tenants | default list))) -}}
{{- fail (printf "the tenant %s has no key: add it to secrets.apiKeys.tenants" $tenant.name) -}}
{{- end -}}
{{- range $tenant.models -}}
{{- if not (has . $names) }}{{ fail (printf "the tenant %s lists the model %s, and the release has %s" $tenant.name . (join ", " $names)) }}{{ end -}}
{{- end -}}
{{- end -}}

{{- range $name := list "ingress" "httpRoute" -}}
{{- if (get $.Values $name | default dict).enabled -}}
{{- if not $.Values.gateway.enabled }}{{ fail (printf "%s leads to the gateway: set gateway.enabled" $name) }}{{ end -}}
{{- if not (or (include "warmroute.guarded" $) $access.open) -}}
{{- fail (printf "%s would open the fleet to anyone: set secrets.apiKeys, or fleet.access.open if something before it checks clients" $name) -}}
{{- end -}}
{{- if and $.Values.networkPolicy.enabled (not $.Values.networkPolicy.clients) -}}
{{- fail (printf "the network policy would block %s: name its proxy in networkPolicy.clients" $name) -}}
{{- end -}}
{{- end -}}
{{- end -}}
{{- with .Values.gateway.picker -}}
{{- if and .enabled (not $.Values.gateway.enabled) }}{{ fail "the picker runs in the gateway: set gateway.enabled" }}{{ end -}}
{{- if and .enabled $.Values.networkPolicy.enabled (not .proxies) -}}
{{- fail "the network policy would block the picker: name Envoy's pods in gateway.picker.proxies" -}}
{{- end -}}
{{- end -}}
