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
{{ include "warmroute.selector" . }}
app.kubernetes.io/version: {{ (first .).Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ (first .).Release.Service }}
{{- end -}}

{{/* Takes (list $ SUFFIX COMPONENT). */}}
{{- define "warmroute.metadata" -}}
name: {{ list (include "warmroute.name" (first .)) (index . 1) | compact | join "-" }}
namespace: {{ (first .).Release.Namespace | quote }}
labels: {{- include "warmroute.labels" (list (first .) (last .)) | nindent 2 }}
{{- end -}}

{{- define "warmroute.image" -}}
image: {{ required "set `image`: none is published, so build deploy/docker/router.Dockerfile and push it" .Values.image | quote }}
imagePullPolicy: {{ .Values.imagePullPolicy }}
{{- end -}}

{{- define "warmroute.anyHost" -}}
{{ ternary "::" "0.0.0.0" .Values.ipv6 }}
{{- end -}}

{{/* The pools that the chart runs, by name, each with its whole `engine`. */}}
{{- define "warmroute.engines" -}}
{{- $engines := dict -}}
{{- $names := list -}}
{{- range .Values.pools -}}
{{- if has .name $names }}{{ fail (printf "two pools are named %s" .name) }}{{ end -}}
{{- $names = append $names .name -}}
{{- if not .service -}}
{{- $_ := set $engines .name (mergeOverwrite (deepCopy $.Values.engine) (.engine | default dict)) -}}
{{- end -}}
{{- end -}}
{{- toYaml $engines -}}
{{- end -}}
