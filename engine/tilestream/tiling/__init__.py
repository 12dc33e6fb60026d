"""Which tiles: a grid at a physical size, restricted to tissue."""
