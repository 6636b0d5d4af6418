"""What a router tells of its requests: the request log, miss attribution, traces and recordings."""
