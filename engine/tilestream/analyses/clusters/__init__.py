"""`cluster` and `search`: kinds of tiles, and tiles of a kind."""
