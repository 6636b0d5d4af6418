{{/*
Each takes (list $ ENGINE). Events hold prompts' tokens, so they stay on the pod's loopback, where an engine connects
and the sidecar binds. Each data-parallel rank adds one to both ports.
*/}}

{{/* Takes (list ENGINE FLAG DEFAULT). Under `auto` the flag is left out, and the engine chooses. */}}
{{- define "warmroute.blockSize" -}}
{{- $size := toString (first .).blockSize -}}
{{- if eq $size "default" }}{{ $size = last . }}{{ end -}}
{{- if ne $size "auto" }}
  - {{ index . 1 }}={{ $size }}
{{- end -}}
{{- end -}}

{{/* Takes (list ENGINE FLAG). An engine uses one GPU unless it is told how to divide the model. */}}
{{- define "warmroute.tensorParallel" -}}
{{- $engine := first . -}}
{{- $told := regexMatch "\"(--(tensor|pipeline|data)[-_]parallel[-_]size|--?(tp|pp|dp)([-_]size)?|--config)[=\"]" (toJson $engine.args) -}}
{{- if and (gt (int $engine.gpus) 1) (not $told) }}
  - {{ last . }}={{ int $engine.gpus }}
{{- end -}}
{{- end -}}

{{/* Takes ENGINE. Empty for one that serves whole requests. */}}
{{- define "warmroute.splitRole" -}}
{{- if has .role (list "prefill" "decode") }}{{ .role }}{{ end -}}
{{- end -}}

{{- define "warmroute.command.vllm" -}}
{{- $ := first . -}}
command: [vllm, serve]
args:
  - {{ quote (last .).model.source }}
  - --port=8000
  {{- include "warmroute.blockSize" (list (last .) "--block-size" "auto") }}
  - --enable-prefix-caching
  - --enable-prompt-tokens-details
  - --shutdown-timeout={{ int $.Values.drainSeconds }}
  - --kv-events-config
  - '{"enable_kv_cache_events":true,"publisher":"zmq","endpoint":"tcp://127.0.0.1:5557","replay_endpoint":"tcp://127.0.0.1:5857"}'
  {{- include "warmroute.tensorParallel" (list (last .) "--tensor-parallel-size") }}
  {{- if and (include "warmroute.splitRole" (last .)) (not (regexMatch "--kv[-_]transfer[-_]config" (toJson (last .).args))) }}
  - --kv-transfer-config
  - '{"kv_connector":"NixlConnector","kv_role":"{{ ternary "kv_producer" "kv_consumer" (eq (last .).role "prefill") }}"}'
  {{- end }}
  {{- if (last .).model.settings.adapters }}
  - --enable-lora
  {{- end }}
{{- end -}}

{{- define "warmroute.command.sglang" -}}
{{- $ := first . -}}
command: [python3, -m, sglang.launch_server]
args:
  - {{ printf "--model-path=%s" (last .).model.source | quote }}
  - --port=8000
  {{- include "warmroute.blockSize" (list (last .) "--page-size" "64") }}
  - --enable-cache-report
  - --enable-metrics
  - --kv-events-config
  - '{"publisher":"zmq","endpoint":"tcp://127.0.0.1:5557","replay_endpoint":"tcp://127.0.0.1:5857"}'
  {{- include "warmroute.tensorParallel" (list (last .) "--tp-size") }}
  {{- with include "warmroute.splitRole" (last .) }}
  - --disaggregation-mode={{ . }}
  {{- end }}
  {{- if (last .).model.settings.adapters }}
  - --enable-lora
  {{- end }}
  {{- if $.Values.secrets.engineApiKey }}
  - --api-key=$(ENGINE_API_KEY)
  {{- end }}
{{- end -}}

{{- define "warmroute.command.worker" -}}
{{- $ := first . -}}
{{- if (last .).model.revision -}}
{{- fail "warmroute's worker takes no model.revision" -}}
{{- end -}}
args:
  - worker
  - {{ printf "--model=%s" (last .).model.source | quote }}
  - --port=8000
  {{- include "warmroute.blockSize" (list (last .) "--block-size" "64") }}
  - --drain-s={{ int $.Values.drainSeconds }}
  {{- if $.Values.secrets.engineApiKey }}
  - --api-key-file=/etc/warmroute-secrets/engine-api-key
  {{- end }}
{{- end -}}

{{/* What the publisher of a cache needs, be it the sidecar or the worker. Takes $. */}}
{{- define "warmroute.publisherEnv" -}}
- name: POD_IP
  valueFrom: {fieldRef: {fieldPath: status.podIP}}
- name: WARMROUTE_ID
  valueFrom: {fieldRef: {fieldPath: metadata.name}}
- {name: WARMROUTE_ADVERTISE_URL, value: "http://{{ ternary "[$(POD_IP)]" "$(POD_IP)" .Values.ipv6 }}:8000"}
- {name: WARMROUTE_ADMIN_TOKEN_FILE, value: /etc/warmroute-secrets/worker-admin-token}
{{ include "warmroute.redisEnv" . }}
{{- end -}}

{{- define "warmroute.engine" -}}
{{- $ := first . -}}
{{- $engine := last . -}}
{{- $resources := deepCopy $engine.resources -}}
{{- if $engine.gpus -}}
{{- $_ := set $resources "limits" (merge (dict $engine.gpuResource $engine.gpus) ($resources.limits | default dict)) -}}
{{- end -}}
{{- $confined := include "warmroute.confined" $ | fromYaml -}}
{{- /* Stock engines compile kernels into their own installations. */ -}}
{{- $_ := set $confined "readOnlyRootFilesystem" (eq $engine.kind "worker") -}}
{{- /* vLLM's image supports a user other than root only in group 0. */ -}}
{{- if eq $engine.kind "vllm" }}{{ $_ := set $confined "runAsGroup" 0 }}{{ end -}}
name: engine
image: {{ required "set `engine.image`: an image of vLLM or SGLang, or your build of deploy/docker/worker.Dockerfile" $engine.image | quote }}
imagePullPolicy: {{ $.Values.imagePullPolicy }}
{{ include (printf "warmroute.command.%s" $engine.kind) . }}
  - "--host={{ include "warmroute.anyHost" $ }}"
  - {{ printf "--served-model-name=%s" (last .).model.name | quote }}
  {{- with (last .).model.revision }}
  - {{ printf "--revision=%s" . | quote }}
  {{- end }}
  {{- range $engine.args }}
  - {{ quote . }}
  {{- end }}
env:
  - {name: USER, value: engine}  # torch asks for a name, which the image may not have for this user
  {{- include "warmroute.modelEnv" $ | nindent 2 }}
  {{- if eq $engine.kind "worker" }}
  {{- include "warmroute.publisherEnv" $ | nindent 2 }}
  {{- else if and (eq $engine.kind "vllm") $engine.model.settings.adapters }}
  - {name: VLLM_ALLOW_RUNTIME_LORA_UPDATING, value: "1"}
  {{- else if eq $engine.kind "sglang" }}
  - {name: SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION, value: "0"}  # or each probe generates a token
  {{- end }}
  {{- if and (eq $engine.kind "vllm") (include "warmroute.splitRole" $engine) }}
  - {name: VLLM_NIXL_SIDE_CHANNEL_HOST, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
  {{- end }}
  {{- if and $.Values.secrets.engineApiKey (ne $engine.kind "worker") }}
  {{- include "warmroute.fromSecret" (list (ternary "VLLM_API_KEY" "ENGINE_API_KEY" (eq $engine.kind "vllm")) $.Values.secrets.engineApiKey) | nindent 2 }}
  {{- end }}
  {{- with $engine.env }}{{ toYaml . | nindent 2 }}{{ end }}
ports: [{name: http, containerPort: 8000}]
startupProbe:
  httpGet: {path: /health, port: http}
  periodSeconds: 5
  timeoutSeconds: 3
  failureThreshold: {{ div $engine.startupSeconds 5 }}
readinessProbe:
  httpGet: {path: /health, port: http}
  periodSeconds: 5
  timeoutSeconds: 3
livenessProbe:
  httpGet: {path: /health, port: http}
  timeoutSeconds: 5
  failureThreshold: 6
{{- if $.Values.shutdownDelaySeconds }}
lifecycle:
  preStop: {sleep: {seconds: {{ int $.Values.shutdownDelaySeconds }}}}  # until every router has seen it terminating
{{- end }}
resources: {{ toJson $resources }}
securityContext: {{ mergeOverwrite $confined $engine.securityContext | toJson }}
volumeMounts:
  - {name: shared-memory, mountPath: /dev/shm}
  {{- if eq $engine.kind "worker" }}
  {{- include "warmroute.secretsMount" $ | nindent 2 }}
  {{- end }}
  {{- include "warmroute.modelMounts" $ | nindent 2 }}
  {{- with $engine.volumeMounts }}{{ toYaml . | nindent 2 }}{{ end }}
{{- end -}}

{{/*
It starts before the engine, so it misses no event, and stops after it. It has no readiness probe: it is not on the
request path. The kubelet still calls the pod unready while it restarts, and routers then go by the engine's health.
*/}}
{{- define "warmroute.sidecar" -}}
{{- $ := first . -}}
name: sidecar
{{ include "warmroute.image" $ }}
restartPolicy: Always
args:
  - sidecar
  - --engine={{ (last .).kind }}
  - "--engine-url=http://{{ ternary "[::1]" "127.0.0.1" $.Values.ipv6 }}:8000"
  - --events=tcp://127.0.0.1:5557
  - --events-bind
  - --replay=tcp://127.0.0.1:5857
  - "--host={{ include "warmroute.anyHost" $ }}"
  - --port=8001
  - --state-dir=/state
  - {{ printf "--model=%s" (last .).model.source | quote }}
  {{- with (last .).model.revision }}
  - {{ printf "--revision=%s" . | quote }}
  {{- end }}
  {{- range $.Values.sidecar.args }}
  - {{ quote . }}
  {{- end }}
env:
  {{- include "warmroute.publisherEnv" $ | nindent 2 }}
  {{- include "warmroute.modelEnv" $ | nindent 2 }}
  {{- if $.Values.secrets.engineApiKey }}
  - {name: WARMROUTE_ENGINE_API_KEY_FILE, value: /etc/warmroute-secrets/engine-api-key}
  {{- end }}
  {{- with $.Values.sidecar.env }}{{ toYaml . | nindent 2 }}{{ end }}
ports: [{name: feed, containerPort: 8001}]
startupProbe:
  httpGet: {path: /health, port: feed}
  periodSeconds: 1
  failureThreshold: 300
livenessProbe:
  httpGet: {path: /health, port: feed}
  timeoutSeconds: 5
  failureThreshold: 6
resources: {{ toJson $.Values.sidecar.resources }}
securityContext: {{- include "warmroute.confined" $ | nindent 2 }}
volumeMounts:
  - {name: sidecar-state, mountPath: /state}
  {{- include "warmroute.secretsMount" $ | nindent 2 }}
  {{- include "warmroute.modelMounts" $ | nindent 2 }}
  {{- with $.Values.sidecar.volumeMounts }}{{ toYaml . | nindent 2 }}{{ end }}
{{- end -}}
