"""What router and worker must agree on: block hashes, prompt rendering and feed messages."""
