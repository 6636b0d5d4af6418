"""The `warmroute` command: one file per subcommand, each importing its work lazily."""
