"""`morphometry`: what the tiles that a classifier attends to look like, in numbers."""
