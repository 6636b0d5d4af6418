{{- if not .Values.secrets.existing }}
{{- $kept := (lookup "v1" "Secret" .Release.Namespace (include "warmroute.name" .)).data | default dict }}
apiVersion: v1
kind: Secret
metadata: {{- include "warmroute.metadata" (list . "" "router") | nindent 2 }}
data:
  {{- range list "admin-token" "worker-admin-token" "redis-password" }}
  {{ . }}: {{ get $kept . | default (randAlphaNum 40 | b64enc) | quote }}
  {{- end }}
{{- end }}
