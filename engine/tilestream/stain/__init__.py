"""Vahadane stain normalisation, on arrays alone."""
