"""The run folder: features in zarr, the status of each slide, and provenance."""
