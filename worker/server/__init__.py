"""The worker's HTTP server. A request passes through `inference_routes`, `generation` and `replies`."""
