"""Follows each worker's feed of block hashes, from Redis or from the worker itself."""
