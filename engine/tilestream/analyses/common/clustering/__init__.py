"""Gaussian mixtures, k-means and PCA for more tiles than fit in memory. `cluster` and `survival` use them."""
