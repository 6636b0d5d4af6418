# No gateway: each pod of the application has its own router. The engines are yours, patched from deploy/patch/.
image: registry.example/warmroute:0.1.0
model:
  name: chat
  source: Qwen/Qwen2.5-7B-Instruct
gateway:
  enabled: false
pools:
  - {name: main, service: my-engines, port: 8000, feedPort: 8001}
client:
  enabled: true
  replicas: 3
  container:
    image: registry.example/my-application:1
    ports: [{name: web, containerPort: 8080}]
