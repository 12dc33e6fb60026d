"""Decodes source tiles, on the GPU or the CPU."""
