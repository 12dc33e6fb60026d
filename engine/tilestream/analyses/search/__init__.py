"""`search` finds the tiles or slides that are most similar to a given one."""
