"""The `bert-tf` command: one module per subcommand."""
