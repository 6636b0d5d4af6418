"""State that outlives one router: its state file, and what the routers of a fleet share through Redis."""
