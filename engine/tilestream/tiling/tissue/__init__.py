"""Tissue detection on a slide's overview, and measures of the slide's quality."""
