{{- if .Values.gateway.enabled }}
{{- $gateway := .Values.gateway }}
{{- $picks := ($gateway.picker).enabled }}
{{- $flags := list }}
{{- if $picks }}{{ $flags = list "--picker-port=9002" }}{{ end }}
{{- $scheme := include "warmroute.adminScheme" . | upper }}
{{- $selector := include "warmroute.selector" (list . "gateway") | fromYaml }}
{{- $spread := dict "maxSkew" 1 "topologyKey" "kubernetes.io/hostname" "whenUnsatisfiable" "ScheduleAnyway" "labelSelector" (dict "matchLabels" $selector) }}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "warmroute.metadata" (list . "gateway" "gateway") | nindent 2 }}
spec:
  {{- if not ($gateway.autoscaling).enabled }}
  replicas: {{ int $gateway.replicas }}
  {{- end }}
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels: {{ toJson $selector }}
  template:
    metadata:
      labels: {{- include "warmroute.podLabels" (list . (include "warmroute.labels" (list . "gateway") | fromYaml) $gateway.podLabels) | nindent 8 }}
      annotations: {{ toJson $gateway.podAnnotations }}
    spec:
      {{- include "warmroute.pod" (list . $gateway.pod (dict "topologySpreadConstraints" (list $spread))) | nindent 6 }}
      serviceAccountName: {{ include "warmroute.name" . }}
      terminationGracePeriodSeconds: {{ include "warmroute.graceSeconds" . }}
      containers:
        - {{ include "warmroute.router" (concat (list . (include "warmroute.anyHost" .) .Values.shutdownDelaySeconds) $flags) | indent 10 | trim }}
          ports:
            - {name: http, containerPort: 30000}
            - {name: admin, containerPort: 29000}
            {{- if $picks }}
            - {name: picker, containerPort: 9002}
            {{- end }}
          startupProbe:
            httpGet: {path: /liveness, port: admin, scheme: {{ $scheme }}}
            periodSeconds: 1
            failureThreshold: 300
          readinessProbe:
            httpGet: {path: /readiness, port: admin, scheme: {{ $scheme }}}
            periodSeconds: 2
            timeoutSeconds: 2
          livenessProbe:
            httpGet: {path: /liveness, port: admin, scheme: {{ $scheme }}}
            timeoutSeconds: 5
            failureThreshold: 6
      volumes: {{- include "warmroute.routerVolumes" . | nindent 8 }}
---
apiVersion: v1
kind: Service
metadata: {{- include "warmroute.metadata" (list . "" "gateway" $gateway.service.annotations) | nindent 2 }}
spec:
  type: {{ $gateway.service.type }}
  selector: {{ toJson $selector }}
  ports: [{name: http, port: {{ int $gateway.service.port }}, targetPort: http}]
---
# Apart, so that a LoadBalancer never exposes it; and reachable with no engine ready, when it is needed most.
apiVersion: v1
kind: Service
metadata: {{- include "warmroute.metadata" (list . "admin" "admin") | nindent 2 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {{ toJson $selector }}
  ports: [{name: admin, port: 29000, targetPort: admin}]
{{- if $picks }}
---
# An InferencePool's endpointPickerRef names this.
apiVersion: v1
kind: Service
metadata: {{- include "warmroute.metadata" (list . "picker" "gateway") | nindent 2 }}
spec:
  selector: {{ toJson $selector }}
  ports: [{name: picker, port: 9002, targetPort: picker, appProtocol: http2}]
{{- end }}
{{- end }}
