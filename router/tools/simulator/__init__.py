"""Runs traces through the shipped dispatcher on a virtual clock, or replays them against a live endpoint."""
