"""Reads text and YAML files as people save them."""
