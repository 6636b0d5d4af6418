"""HTTP in and out. It reads a request, asks the dispatcher for a worker, and relays that worker's reply."""
