"""What is kept in workers' caches on purpose."""
