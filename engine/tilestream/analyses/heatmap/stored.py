from .result import TOP_TILES as TOP_TILES  # noqa  # TEMPORARY
from .result import open_heatmaps as open_heatmaps  # TEMPORARY
