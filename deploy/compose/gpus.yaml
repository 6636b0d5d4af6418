# One GPU for each worker: docker compose -f deploy/compose/compose.yaml -f deploy/compose/gpus.yaml up --build
services:
  worker-0:
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, device_ids: ["0"], capabilities: [gpu]}]
  worker-1:
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, device_ids: ["1"], capabilities: [gpu]}]
