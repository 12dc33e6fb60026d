"""`heatmap` draws a classifier's attention on the slides, and lists the tiles with the most attention."""
