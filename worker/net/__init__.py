"""Networking that routers, workers and sidecars share."""
