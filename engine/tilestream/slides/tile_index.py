from .reader import TileIndex as TileIndex  # TEMPORARY
