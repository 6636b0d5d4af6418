"""What routers, workers and sidecars must agree on, also across releases. It does no I/O.

- `hashing`: block hashes, by which every process names a cached prefix.
- `feed`: the messages in which a worker publishes its KV cache state.
- `redis_layout`: the Redis keys that one process writes and another reads.
- `stream_events`: the server-sent events and token counts of a reply.
- `errors`: the JSON error bodies, which a client must find the same from a router and from a worker.
- `pins`: the body and the reply of `POST /cache/pins`. A worker must accept every pin that a router has accepted.
- `thrash`: the threshold behind the `thrashing` field, so that a worker and a router report the same thing.
- `versioned`: the rule for reading JSON that another release stored: skip unknown fields, refuse another version.
"""
