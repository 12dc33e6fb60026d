"""`study`: the commands of a TOML file, in order, less those that are up to date."""
