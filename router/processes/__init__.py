"""One router as several processes: a hub that keeps the books, and spokes that serve."""
