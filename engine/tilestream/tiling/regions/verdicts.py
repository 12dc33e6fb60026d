from .tile_lists import ROW as ROW  # noqa  # TEMPORARY
from .tile_lists import TileScores as Verdicts  # noqa  # TEMPORARY
from .tile_lists import StoredTileScores as StoredVerdicts  # noqa  # TEMPORARY
from .tile_lists import write_tile_scores as write_verdicts  # noqa  # TEMPORARY
