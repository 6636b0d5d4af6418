apiVersion: v2
name: warmroute
description: A cache-aware router for LLM fleets, with its engines and their sidecars
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0"  # native sidecars, and preStop's sleep
