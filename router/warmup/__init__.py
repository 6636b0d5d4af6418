"""What is put into workers' caches on purpose: pins, and the warm-up of a worker that joins."""
