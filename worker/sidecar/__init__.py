"""Turns the KV events of a stock vLLM or SGLang into the feed that routers follow.

A batch of events passes through `subscriber` (ZMQ), `sequence` (order and gaps), `mirror` (the cache's state) and
`rank` (the feed). `sidecar` runs those for each data-parallel rank, and `engine_watch` polls the engine's HTTP routes.
"""
