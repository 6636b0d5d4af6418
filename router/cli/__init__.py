"""The `warmroute` command: one file per subcommand, with `configure` for its flags and `run` for its work.

`warmroute --help` imports every one of them, so they import third-party libraries only inside those functions.
"""
