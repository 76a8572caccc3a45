"""Model sizes (`sizes/`) and training recipes (`recipes/`), as TOML files."""
