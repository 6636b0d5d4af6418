{{/* The router's container, without its probes. Takes (list $ HOST SHUTDOWN_DELAY_SECONDS). */}}
{{- define "warmroute.router" -}}
{{- $ := first . -}}
name: router
{{ include "warmroute.image" $ }}
args:
  - router
  - --config=/etc/warmroute/fleet.yaml
  - "--host={{ index . 1 }}"
  - --shutdown-delay-s={{ last . | int }}
  - --drain-s={{ int $.Values.drainSeconds }}
  {{- range $.Values.router.args }}
  - {{ quote . }}
  {{- end }}
env:
  {{- include "warmroute.token" (list $ "WARMROUTE_ADMIN_TOKEN" "admin-token") | nindent 2 }}
  {{- include "warmroute.token" (list $ "WARMROUTE_WORKER_ADMIN_TOKEN" "worker-admin-token") | nindent 2 }}
  {{- with $.Values.secrets.engineApiKey }}
  {{- include "warmroute.fromSecret" (list "WARMROUTE_WORKER_API_KEY" .) | nindent 2 }}
  {{- end }}
  {{- include "warmroute.redisEnv" $ | nindent 2 }}
  {{- include "warmroute.modelEnv" $ | nindent 2 }}
  {{- with $.Values.router.env }}{{ toYaml . | nindent 2 }}{{ end }}
resources: {{ toJson $.Values.router.resources }}
securityContext: {{- include "warmroute.confined" $ | nindent 2 }}
volumeMounts:
  # The whole folder, since a subPath is never updated.
  - {name: warmroute-fleet, mountPath: /etc/warmroute, readOnly: true}
  - {name: warmroute-account, mountPath: /var/run/secrets/kubernetes.io/serviceaccount, readOnly: true}
  {{- include "warmroute.modelMounts" $ | nindent 2 }}
{{- end -}}

{{/* The account's token is mounted by name, so that an application beside the router does not get it. */}}
{{- define "warmroute.routerVolumes" -}}
- name: warmroute-fleet
  configMap: {name: {{ include "warmroute.name" . }}}
- name: warmroute-account
  projected:
    sources:
      - serviceAccountToken: {path: token, expirationSeconds: 3600}
      - configMap: {name: kube-root-ca.crt, items: [{key: ca.crt, path: ca.crt}]}
      - downwardAPI: {items: [{path: namespace, fieldRef: {fieldPath: metadata.namespace}}]}
{{ include "warmroute.modelVolumes" (list . dict) }}
{{- end -}}
