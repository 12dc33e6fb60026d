"""Tiled TIFF and TIFF in strips: Aperio, Philips, OME and generic."""
