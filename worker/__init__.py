"""The inference worker. Private: programs import from `warmroute`.

Imports inside this package are relative, so that `warmroute` can load it beside a user's own `worker.py`.
"""
