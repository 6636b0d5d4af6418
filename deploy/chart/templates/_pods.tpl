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

{{/* Takes (list $ VARIABLE KEY). */}}
{{- define "warmroute.token" -}}
{{- $name := (first .).Values.secrets.existing | default (include "warmroute.name" (first .)) -}}
{{ include "warmroute.fromSecret" (list (index . 1) (dict "name" $name "key" (last .))) }}
{{- end -}}

{{- define "warmroute.redisEnv" -}}
{{- if .Values.secrets.redisUrl -}}
{{ include "warmroute.fromSecret" (list "WARMROUTE_REDIS_URL" .Values.secrets.redisUrl) }}
{{- else -}}
{{ include "warmroute.token" (list . "REDIS_PASSWORD" "redis-password") }}
- {name: WARMROUTE_REDIS_URL, value: "redis://:$(REDIS_PASSWORD)@{{ include "warmroute.name" . }}-redis:6379/0"}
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
