# Adds the sidecar to an engine Deployment, for a release named warmroute in the same namespace. Set the image, and
# apply it together with vllm.yaml or sglang.yaml: see docs/kubernetes.md.
spec:
  template:
    metadata:
      labels:
        warmroute/fleet: warmroute  # admits it to the chart's Redis
    spec:
      enableServiceLinks: false  # or the release's Service would set WARMROUTE_PORT, which is a flag
      terminationGracePeriodSeconds: 140
      initContainers:
        - name: warmroute-sidecar
          image: registry.example/warmroute:0.1.0
          restartPolicy: Always
          args:
            - sidecar
            - --events=tcp://127.0.0.1:5557
            - --events-bind
            - --replay=tcp://127.0.0.1:5857
            - --host=0.0.0.0
            - --port=8001
            - --state-dir=/state
          env:
            - name: POD_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
            - name: WARMROUTE_ID
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            - name: WARMROUTE_ADMIN_TOKEN_FILE
              value: /etc/warmroute-secrets/worker-admin-token
            - name: WARMROUTE_FLEET
              value: default  # the release's fleetName, if it has one
            - name: REDIS_PASSWORD
              valueFrom: {secretKeyRef: {name: warmroute, key: redis-password}}
            - name: WARMROUTE_REDIS_URL
              value: redis://:$(REDIS_PASSWORD)@warmroute-redis:6379/0
          ports: [{name: feed, containerPort: 8001}]
          startupProbe:
            httpGet: {path: /health, port: feed}
            periodSeconds: 1
            failureThreshold: 300
          livenessProbe:
            httpGet: {path: /health, port: feed}
            timeoutSeconds: 5
            failureThreshold: 6
          resources:
            requests: {cpu: 200m, memory: 256Mi}
            limits: {memory: 1Gi}
          securityContext:
            runAsNonRoot: true
            runAsUser: 65532
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
          volumeMounts:
            - {name: warmroute-state, mountPath: /state}
            - {name: warmroute-secrets, mountPath: /etc/warmroute-secrets, readOnly: true}
      volumes:
        - {name: warmroute-state, emptyDir: {}}
        - name: warmroute-secrets
          projected:  # optional, so that a deleted token takes its file with it
            sources:
              - secret: {name: warmroute, optional: true, items: [{key: worker-admin-token, path: worker-admin-token}]}
