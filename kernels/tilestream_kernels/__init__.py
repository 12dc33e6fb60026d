"""CUDA kernels and their launchers. They know arrays, not slides."""
