"""Maps of a value for each tile of a slide, as pictures and as GeoJSON for QuPath."""
