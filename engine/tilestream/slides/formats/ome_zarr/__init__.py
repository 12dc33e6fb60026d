"""OME-Zarr: NGFF 0.4 on Zarr 2, and NGFF 0.5 on Zarr 3."""
