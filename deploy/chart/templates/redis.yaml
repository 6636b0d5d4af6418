{{- if not .Values.secrets.redisUrl }}
{{- $volume := .Values.redis.volume }}
{{- if not $volume }}
{{- $volume = dict "persistentVolumeClaim" (dict "claimName" (printf "%s-redis" (include "warmroute.name" .))) }}
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {{- include "warmroute.metadata" (list . "redis" "redis") | nindent 2 }}
spec:
  accessModes: [ReadWriteOnce]
  {{- with .Values.redis.storageClass }}
  storageClassName: {{ quote . }}
  {{- end }}
  {{- /* `helm upgrade --reuse-values` does not see values.yaml. */}}
  resources: {requests: {storage: {{ .Values.redis.storage | default "4Gi" | quote }}}}
---
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "warmroute.metadata" (list . "redis" "redis") | nindent 2 }}
spec:
  replicas: 1
  strategy: {type: Recreate}  # two at once would split the routers
  selector:
    matchLabels: {{- include "warmroute.selector" (list . "redis") | nindent 6 }}
  template:
    metadata:
      labels: {{- include "warmroute.podLabels" (list . (include "warmroute.selector" (list . "redis") | fromYaml) dict) | nindent 8 }}
    spec:
      {{- include "warmroute.pod" (list . .Values.redis.pod dict) | nindent 6 }}
      containers:
        - name: redis
          image: {{ quote .Values.redis.image }}
          imagePullPolicy: {{ .Values.imagePullPolicy }}
          command: [redis-server]
          # Protected mode keeps other hosts out even if the Secret's password is empty.
          args: [--dir, /data, --appendonly, "yes", --save, "", --maxmemory, {{ quote .Values.redis.maxMemory }},
            --protected-mode, "yes", --requirepass, $(REDIS_PASSWORD)]
          env: {{- include "warmroute.redisPassword" . | nindent 12 }}
          ports: [{name: redis, containerPort: 6379}]
          readinessProbe:
            tcpSocket: {port: redis}
            periodSeconds: 2
          livenessProbe:
            tcpSocket: {port: redis}
            failureThreshold: 6
          resources: {{ toJson .Values.redis.resources }}
          securityContext: {{- include "warmroute.confined" . | nindent 12 }}
          volumeMounts: [{name: data, mountPath: /data}]
      volumes:
        - {{ merge (dict "name" "data") $volume | toJson }}
---
apiVersion: v1
kind: Service
metadata: {{- include "warmroute.metadata" (list . "redis" "redis") | nindent 2 }}
spec:
  selector: {{- include "warmroute.selector" (list . "redis") | nindent 4 }}
  ports: [{name: redis, port: 6379, targetPort: redis}]
{{- end }}
