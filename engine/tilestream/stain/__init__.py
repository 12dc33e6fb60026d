"""Stain normalisation of arrays of pixels."""
