"""`bench`: the speed of each stage, beside other readers on the same tiles."""
