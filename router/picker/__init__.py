"""The endpoint picker: Envoy carries the requests, and asks the dispatcher where each one goes."""
