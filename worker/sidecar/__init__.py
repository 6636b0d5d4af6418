"""Turns the KV events of a stock vLLM or SGLang into the feed that routers follow."""
