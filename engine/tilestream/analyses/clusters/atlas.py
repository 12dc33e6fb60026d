from ..common.clustering.model import draw_atlas as draw_atlas  # TEMPORARY
