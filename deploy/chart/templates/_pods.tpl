{{/* What every pod's spec starts with. Takes (list $ MORE_SPEC DEFAULTS). */}}
{{- define "warmroute.pod" -}}
{{- $ := first . -}}
{{- /* A Service named warmroute would set WARMROUTE_PORT, which is a flag. */ -}}
{{- $spec := dict "enableServiceLinks" false "automountServiceAccountToken" false -}}
{{- $_ := set $spec "securityContext" (deepCopy $.Values.podSecurityContext) -}}
{{- range $.Values.imagePullSecrets -}}
{{- $_ := set $spec "imagePullSecrets" (append ($spec.imagePullSecrets | default list) (dict "name" .)) -}}
{{- end -}}
{{- mergeOverwrite $spec (last .) (index . 1) | toYaml -}}
{{- end -}}

{{/* The delay, the drain, and time to close. */}}
{{- define "warmroute.graceSeconds" -}}
{{ add .Values.shutdownDelaySeconds .Values.drainSeconds 15 }}
{{- end -}}

{{- define "warmroute.confined" -}}
allowPrivilegeEscalation: false
readOnlyRootFilesystem: true
capabilities: {drop: [ALL]}
{{- end -}}

{{/* Takes (list VARIABLE {name, key}). */}}
{{- define "warmroute.fromSecret" -}}
- name: {{ first . }}
  valueFrom: {secretKeyRef: {{ last . | toJson }}}
{{- end -}}

{{- define "warmroute.secretName" -}}
{{ .Values.secrets.existing | default (include "warmroute.name" .) }}
{{- end -}}

{{- define "warmroute.redisPassword" -}}
{{ include "warmroute.fromSecret" (list "REDIS_PASSWORD" (dict "name" (include "warmroute.secretName" .) "key" "redis-password")) }}
{{- end -}}

{{/*
Tokens and keys are files, which the kubelet keeps up to date. Each source is optional, so that a deleted key takes its
file with it: otherwise the kubelet would keep the last one. A program that lacks its file does not start.
Takes (list $ TOKEN...).
*/}}
{{- define "warmroute.secretsVolume" -}}
{{- $ := first . -}}
name: warmroute-secrets
projected:
  sources:
    - secret:
        name: {{ include "warmroute.secretName" $ | quote }}
        optional: true
        items:
          {{- range rest . }}
          - {key: {{ . }}, path: {{ . }}}
          {{- end }}
    {{- with $.Values.secrets.engineApiKey }}
    - secret: {name: {{ quote .name }}, optional: true, items: [{key: {{ quote .key }}, path: engine-api-key}]}
    {{- end }}
{{- end -}}

{{- define "warmroute.secretsMount" -}}
- {name: warmroute-secrets, mountPath: /etc/warmroute-secrets, readOnly: true}
{{- end -}}

{{- define "warmroute.redisEnv" -}}
{{- if .Values.secrets.redisUrl -}}
{{ include "warmroute.fromSecret" (list "WARMROUTE_REDIS_URL" .Values.secrets.redisUrl) }}
{{- else -}}
{{ include "warmroute.redisPassword" . }}
- {name: WARMROUTE_REDIS_URL, value: "redis://:$(REDIS_PASSWORD)@{{ include "warmroute.name" . }}-redis:6379/0"}
{{- end -}}
{{- /* The chart's own Redis holds no other fleet, and a router that is given a name does not look for one. */ -}}
{{- with .Values.fleetName | default (ternary "" "default" (not (empty .Values.secrets.redisUrl))) }}
- {name: WARMROUTE_FLEET, value: {{ quote . }}}
{{- end -}}
{{- end -}}

{{- define "warmroute.modelEnv" -}}
- {name: HOME, value: /cache}
- {name: HF_HOME, value: /cache/huggingface}
{{- with .Values.secrets.hubToken }}
{{ include "warmroute.fromSecret" (list "HF_TOKEN" .) }}
{{- end -}}
{{- end -}}

{{- define "warmroute.modelMounts" -}}
- {name: warmroute-cache, mountPath: /cache}
- {name: warmroute-tmp, mountPath: /tmp}
{{- if .Values.model.volume }}
- {name: warmroute-models, mountPath: /models, readOnly: true}
{{- end -}}
{{- end -}}

{{/* Takes (list $ CACHE_VOLUME). */}}
{{- define "warmroute.modelVolumes" -}}
- {{ merge (dict "name" "warmroute-cache") (last . | default (dict "emptyDir" dict)) | toJson }}
- {name: warmroute-tmp, emptyDir: {}}
{{- with (first .).Values.model.volume }}
- {{ merge (dict "name" "warmroute-models") . | toJson }}
{{- end -}}
{{- end -}}

{{/* Takes (list MOUNTS VOLUMES WHERE). */}}
{{- define "warmroute.checkMounts" -}}
{{- $where := last . -}}
{{- $volumes := list -}}
{{- range index . 1 }}{{ $volumes = append $volumes .name }}{{ end -}}
{{- range first . -}}
{{- if not (has .name $volumes) }}{{ fail (printf "a volumeMount names %s, which is not in %s" .name $where) }}{{ end -}}
{{- end -}}
{{- end -}}
