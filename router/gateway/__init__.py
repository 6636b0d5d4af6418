"""The request path: accept, forward, relay."""
