"""The inference worker, the sidecar, and what the router shares with them. Programs import from `warmroute`.

Imports inside this package are relative, so that `warmroute` can load it beside a user's own `worker.py`.
"""
