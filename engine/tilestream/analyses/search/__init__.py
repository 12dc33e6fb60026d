"""`search` finds the tiles that are most similar to a given tile."""
