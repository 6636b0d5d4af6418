{{/* Short enough for a pool's name to follow. */}}
{{- define "warmroute.name" -}}
{{- $name := ternary .Release.Name (printf "%s-warmroute" .Release.Name) (contains "warmroute" .Release.Name) -}}
{{- if gt (len $name) 39 -}}
{{- $name = printf "%s-%s" (trunc 32 $name | trimSuffix "-") (sha256sum $name | trunc 6) -}}
{{- end -}}
{{- $name -}}
{{- end -}}

{{/* Takes (list $ COMPONENT), as does the next. */}}
{{- define "warmroute.selector" -}}
app.kubernetes.io/name: warmroute
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end -}}

{{- define "warmroute.labels" -}}
{{- $ := first . -}}
{{- $own := dict "app.kubernetes.io/version" $.Chart.AppVersion "app.kubernetes.io/managed-by" $.Release.Service -}}
{{- include "warmroute.podLabels" (list $ (merge $own (include "warmroute.selector" . | fromYaml)) dict) -}}
{{- end -}}

{{/* Takes (list $ THE_CHARTS THE_USERS). A user's label cannot replace one that a selector needs. */}}
{{- define "warmroute.podLabels" -}}
{{- $given := merge (dict) (last . | default dict) ((first .).Values.commonLabels | default dict) -}}
{{- range $name, $_ := $given -}}
{{- if regexMatch "^(app.kubernetes.io/(name|instance|component)|warmroute/pool)$" $name -}}
{{- fail (printf "the label %s is the chart's own: leave it out of commonLabels and podLabels" $name) -}}
{{- end -}}
{{- end -}}
{{- merge $given (index . 1) | toYaml -}}
{{- end -}}

{{/* Takes (list $ SUFFIX COMPONENT), and then perhaps the object's own annotations. */}}
{{- define "warmroute.metadata" -}}
{{- $ := first . -}}
name: {{ list (include "warmroute.name" $) (index . 1) | compact | join "-" }}
namespace: {{ $.Release.Namespace | quote }}
labels: {{- include "warmroute.labels" (list $ (index . 2)) | nindent 2 }}
{{- with merge (dict) (slice . 3 | first | default dict) ($.Values.commonAnnotations | default dict) }}
annotations: {{ toJson . }}
{{- end }}
{{- end -}}

{{- define "warmroute.image" -}}
image: {{ required "set `image`: none is published, so build deploy/docker/router.Dockerfile and push it" .Values.image | quote }}
imagePullPolicy: {{ .Values.imagePullPolicy }}
{{- end -}}

{{- define "warmroute.anyHost" -}}
{{ ternary "::" "0.0.0.0" .Values.ipv6 }}
{{- end -}}

{{/* Under `models`: every model with its `pools`, and every pool that the chart runs with its whole `engine`. */}}
{{- define "warmroute.models" -}}
{{- $models := list -}}
{{- $owners := dict -}}
{{- range $given := .Values.models | default (list (merge (dict "pools" .Values.pools) (omit .Values.model "volume"))) -}}
{{- $slug := regexReplaceAll "[^a-z0-9]+" (lower $given.name) "-" | trimAll "-" -}}
{{- if or (gt (len $slug) 16) (not $slug) -}}
{{- $slug = list (trunc 9 $slug | trimSuffix "-") (sha256sum $given.name | trunc 6) | compact | join "-" -}}
{{- end -}}
{{- $pools := list -}}
{{- range $pool := $given.pools | default (list (dict "name" $slug)) -}}
{{- if hasKey $owners $pool.name -}}
{{- fail (printf "two pools are named %s; a pool names its Deployment, so each needs its own name in a release" $pool.name) -}}
{{- end -}}
{{- $_ := set $owners $pool.name $given.name -}}
{{- $whole := omit $pool "engine" -}}
{{- if not (or $pool.service $pool.inferencePool) -}}
{{- $_ := set $whole "engine" (mergeOverwrite (deepCopy $.Values.engine) (deepCopy ($given.engine | default dict)) ($pool.engine | default dict)) -}}
{{- end -}}
{{- $pools = append $pools $whole -}}
{{- end -}}
{{- $models = append $models (merge (dict "pools" $pools "settings" ($given.settings | default dict)) (omit $given "pools" "engine" "settings")) -}}
{{- end -}}
{{- toYaml (dict "models" $models) -}}
{{- end -}}

{{/* The pools that the chart runs, by name. Each is its whole `engine`, with its `model`, `role` and `peerPort`. */}}
{{- define "warmroute.engines" -}}
{{- $engines := dict -}}
{{- range $model := (include "warmroute.models" . | fromYaml).models -}}
{{- range $model.pools -}}
{{- if .engine }}{{ $_ := set $engines .name (merge (dict "model" (omit $model "pools")) (pick . "role" "peerPort") .engine) }}{{ end -}}
{{- end -}}
{{- end -}}
{{- toYaml $engines -}}
{{- end -}}

{{/* "true" if the routers ask clients who they are. */}}
{{- define "warmroute.guarded" -}}
{{- $access := .Values.fleet.access | default dict -}}
{{- $given := toJson (pick .Values.router "args" "env") -}}
{{- if or .Values.secrets.apiKeys $access.tenants $access.tenant_header (regexMatch "\"(--api-keys|WARMROUTE_API_KEYS)[=\"]" $given) }}true{{ end -}}
{{- end -}}
