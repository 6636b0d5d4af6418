{{/* The router's container, without its probes. Takes (list $ HOST SHUTDOWN_DELAY_SECONDS FLAG...). */}}
{{- define "warmroute.router" -}}
{{- $ := first . -}}
name: router
{{ include "warmroute.image" $ }}
args:
  - router
  - --config=/etc/warmroute/fleet.yaml
  - "--host={{ index . 1 }}"
  - --shutdown-delay-s={{ index . 2 | int }}
  - --drain-s={{ int $.Values.drainSeconds }}
  {{- range concat (slice . 3) $.Values.router.args }}
  - {{ quote . }}
  {{- end }}
env:
  - {name: WARMROUTE_STATE_DIR, value: /state/router}  # a folder that the router makes, and so owns
  # For commands under `kubectl exec`. The router itself has these from its fleet file.
  - {name: WARMROUTE_ADMIN_TOKEN_FILE, value: /etc/warmroute-secrets/admin-token}
  - {name: WARMROUTE_WORKER_ADMIN_TOKEN_FILE, value: /etc/warmroute-secrets/worker-admin-token}
  {{- include "warmroute.redisEnv" $ | nindent 2 }}
  {{- include "warmroute.modelEnv" $ | nindent 2 }}
  {{- with $.Values.router.env }}{{ toYaml . | nindent 2 }}{{ end }}
resources: {{ toJson $.Values.router.resources }}
securityContext: {{- include "warmroute.confined" $ | nindent 2 }}
volumeMounts:
  # The whole folder, since a subPath is never updated.
  - {name: warmroute-fleet, mountPath: /etc/warmroute, readOnly: true}
  {{- include "warmroute.secretsMount" $ | nindent 2 }}
  {{- if $.Values.secrets.apiKeys }}
  - {name: warmroute-api-keys, mountPath: /etc/warmroute-api-keys, readOnly: true}
  {{- end }}
  - {name: warmroute-state, mountPath: /state}
  - {name: warmroute-account, mountPath: /var/run/secrets/kubernetes.io/serviceaccount, readOnly: true}
  {{- include "warmroute.modelMounts" $ | nindent 2 }}
  {{- with $.Values.router.volumeMounts }}{{ toYaml . | nindent 2 }}{{ end }}
{{- end -}}

{{/* The account's token is mounted by name, so that an application beside the router does not get it. */}}
{{- define "warmroute.routerVolumes" -}}
- name: warmroute-fleet
  configMap: {name: {{ include "warmroute.name" . }}}
- {{ include "warmroute.secretsVolume" (list . "admin-token" "worker-admin-token") | indent 2 | trim }}
{{- with .Values.secrets.apiKeys }}
- {name: warmroute-api-keys, projected: {sources: [{secret: {name: {{ quote .name }}, optional: true}}]}}
{{- end }}
- {name: warmroute-state, emptyDir: {}}  # outlasts the container; Redis's volume outlasts the pod
- name: warmroute-account
  projected:
    sources:
      - serviceAccountToken: {path: token, expirationSeconds: 3600}
      - configMap: {name: kube-root-ca.crt, items: [{key: ca.crt, path: ca.crt}]}
      - downwardAPI: {items: [{path: namespace, fieldRef: {fieldPath: metadata.namespace}}]}
{{ include "warmroute.modelVolumes" (list . dict) }}
{{- with .Values.router.volumes }}{{ toYaml . | nindent 0 }}{{ end }}
{{- end -}}

{{/* A gateway that is given a certificate serves its admin port under TLS too. */}}
{{- define "warmroute.adminScheme" -}}
{{- $given := toJson (pick .Values.router "args" "env") -}}
{{ ternary "https" "http" (regexMatch "\"(--tls-cert|WARMROUTE_TLS_CERT)[=\"]" $given) }}
{{- end -}}
