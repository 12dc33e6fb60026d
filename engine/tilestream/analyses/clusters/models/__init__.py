"""Gaussian mixtures, k-means and PCA on more rows than fit in memory."""
