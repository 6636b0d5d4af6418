"""Which workers exist and what they have cached: discovery, health checks and feeds."""
