"""Publishes the feed of cached blocks, to Redis and over HTTP."""
