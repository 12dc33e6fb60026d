"""From file to pixels: headers, levels, the tile index and the choice of decoder."""
