# A JSON patch, after sidecar.yaml. The engine is the first container, takes its flags in `args`, and has port 30000.
- {op: test, path: /spec/template/spec/initContainers/0/name, value: warmroute-sidecar}
- {op: add, path: /spec/template/spec/initContainers/0/args/-, value: --engine=sglang}
- {op: add, path: /spec/template/spec/initContainers/0/args/-, value: "--engine-url=http://127.0.0.1:30000"}
- {op: add, path: /spec/template/spec/initContainers/0/args/-, value: "--advertise-url=http://$(POD_IP):30000"}
- {op: add, path: /spec/template/spec/containers/0/lifecycle, value: {preStop: {sleep: {seconds: 5}}}}
- {op: add, path: /spec/template/spec/containers/0/args/-, value: --enable-cache-report}
- {op: add, path: /spec/template/spec/containers/0/args/-, value: --enable-metrics}
- {op: add, path: /spec/template/spec/containers/0/args/-, value: --kv-events-config}
- op: add
  path: /spec/template/spec/containers/0/args/-
  value: '{"publisher":"zmq","endpoint":"tcp://127.0.0.1:5557","replay_endpoint":"tcp://127.0.0.1:5857"}'
