from ..common.clustering.model import TileFeatures as TileRows  # noqa  # TEMPORARY
