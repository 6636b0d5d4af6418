"""From a request to its tokens, where the router needs an engine's help with that."""
