"""What outlasts one router: its state file, and what it shares with the other routers of its fleet."""
