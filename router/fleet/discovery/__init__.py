"""The ways of finding a pool's workers: DNS, Kubernetes, and processes on this machine."""
