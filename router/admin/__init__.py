"""The admin port: routes and metrics."""
