# A JSON patch, after sidecar.yaml. The engine is the first container, takes its flags in `args`, and has port 8000.
- {op: test, path: /spec/template/spec/initContainers/0/name, value: warmroute-sidecar}
- {op: add, path: /spec/template/spec/initContainers/0/args/-, value: --engine=vllm}
- {op: add, path: /spec/template/spec/initContainers/0/args/-, value: "--engine-url=http://127.0.0.1:8000"}
- {op: add, path: /spec/template/spec/initContainers/0/args/-, value: "--advertise-url=http://$(POD_IP):8000"}
- {op: add, path: /spec/template/spec/containers/0/lifecycle, value: {preStop: {sleep: {seconds: 5}}}}
- {op: add, path: /spec/template/spec/containers/0/args/-, value: --enable-prefix-caching}
- {op: add, path: /spec/template/spec/containers/0/args/-, value: --enable-prompt-tokens-details}
- {op: add, path: /spec/template/spec/containers/0/args/-, value: --shutdown-timeout=120}
- {op: add, path: /spec/template/spec/containers/0/args/-, value: --kv-events-config}
- op: add
  path: /spec/template/spec/containers/0/args/-
  value: '{"enable_kv_cache_events":true,"publisher":"zmq","endpoint":"tcp://127.0.0.1:5557","replay_endpoint":"tcp://127.0.0.1:5857"}'
