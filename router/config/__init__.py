"""A router's configuration. Each setting is declared once, as a field of one of two models.

- `RouterSettings` (router_settings.py) belongs to one process: ports, secrets, limits and code to import.
- `FleetSpec` (schema.py) has the models and their pools, which replicas share through Redis.

Flags, variables, the fleet file's keys, its JSON Schema and docs/configuration.md are derived from those fields.
"""
