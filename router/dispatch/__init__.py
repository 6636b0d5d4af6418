"""A request's life cycle, with no HTTP in it: `open`, `next` and `close`."""
