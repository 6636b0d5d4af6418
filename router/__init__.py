"""The router. Private: programs import from `warmroute`."""
