# warmroute's own workers in two pools. Swap the weights to start a gated rollout, and remove blue once it is complete.
image: registry.example/warmroute:0.1.0
model:
  settings:
    rollout: {steps: [10, 50, 100], step_s: 120}
engine:
  kind: worker
  image: registry.example/warmroute-worker:0.1.0
  blockSize: 16
pools:
  - {name: blue, weight: 100}
  - name: green
    weight: 0
    engine: {args: [--host-cache-tokens=1000000]}
