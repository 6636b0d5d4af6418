"""Revisions of the fleet, and moving traffic from one to the next."""
