{{- if .Values.client.enabled }}
{{- $client := .Values.client }}
{{- $_ := required "set `client.container.image`: your application's" $client.container.image }}
{{- $confined := omit (include "warmroute.confined" . | fromYaml) "readOnlyRootFilesystem" }}
{{- $app := mergeOverwrite (dict "name" "app" "securityContext" $confined) (deepCopy $client.container) }}
{{- $_ := set $app "env" (prepend ($app.env | default list) (dict "name" "OPENAI_BASE_URL" "value" "http://127.0.0.1:30000/v1")) }}
{{- /* A kubelet's own HTTP probes cannot reach a pod's loopback. */}}
{{- $probe := list "python" "-c" "import http.client as h; c = h.HTTPConnection('127.0.0.1', 29000); c.request('GET', '/liveness'); assert c.getresponse().status == 200" }}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "warmroute.metadata" (list . "client" "client") | nindent 2 }}
spec:
  replicas: {{ int $client.replicas }}
  selector:
    matchLabels: {{- include "warmroute.selector" (list . "client") | nindent 6 }}
  template:
    metadata:
      labels: {{- include "warmroute.podLabels" (list . (include "warmroute.labels" (list . "client") | fromYaml) $client.podLabels) | nindent 8 }}
      annotations: {{ toJson $client.podAnnotations }}
    spec:
      {{- include "warmroute.pod" (list . $client.pod dict) | nindent 6 }}
      serviceAccountName: {{ include "warmroute.name" . }}
      terminationGracePeriodSeconds: {{ include "warmroute.graceSeconds" . }}
      initContainers:
        # It stops after the application, so it needs no delay.
        - {{ include "warmroute.router" (list . "127.0.0.1" 0) | indent 10 | trim }}
          restartPolicy: Always
          startupProbe:
            exec: {command: {{ toJson $probe }}}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 150
          livenessProbe:
            exec: {command: {{ toJson $probe }}}
            timeoutSeconds: 5
            failureThreshold: 6
      containers:
        - {{ toJson $app }}
      volumes: {{- include "warmroute.routerVolumes" . | nindent 8 }}
        {{- with $client.volumes }}{{ toYaml . | nindent 8 }}{{ end }}
{{- end }}
