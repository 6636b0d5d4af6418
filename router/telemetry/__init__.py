"""What a router reports about its requests: the request log, miss attribution, traces and recordings."""
