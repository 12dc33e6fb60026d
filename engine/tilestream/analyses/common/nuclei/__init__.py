"""Nuclei in H&E images: their outlines and their shapes, on arrays alone."""
