"""Which workers exist and what they hold: discovery, health and the feed."""
