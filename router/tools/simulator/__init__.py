"""The shipped placement, scheduler and cache on a virtual clock; and the same traces against a live endpoint."""
