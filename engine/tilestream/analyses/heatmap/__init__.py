"""`heatmap`: where a classifier looked, and the tiles it weighed most."""
