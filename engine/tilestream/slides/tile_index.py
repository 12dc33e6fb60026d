from .reader import TileIndex as TileIndex  # noqa  # TEMPORARY
