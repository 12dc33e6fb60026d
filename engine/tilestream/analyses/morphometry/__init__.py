"""`morphometry` measures the nuclei in the tiles that a classifier attends to, and analyses ratings of them."""
